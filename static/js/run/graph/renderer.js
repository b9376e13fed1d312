// Renders a laid-out graph as SVG. Click handlers dispatch on `data-action` and `data-name`.

import { joinClassNames, svg } from "../../lib/dom.js";
import { STATUS_SYMBOLS } from "../../lib/widgets.js";

const BUTTON_SIZE = 16;

/** @param {Api.Box} box @param {number} y */
function createTitle({ status, title }, y) {
  const sign = status in STATUS_SYMBOLS && svg("tspan", { class: "status-symbol" }, `${STATUS_SYMBOLS[status]} `);
  return svg("text", { x: 10, y }, sign, svg("tspan", { class: "name" }, title));
}

/** @param {Api.Box} box @param {string} action @param {string} label @param {number} y @param {string} [text] */
function createNodeButton(box, action, label, y, text) {
  const width = text ? 8 + 6 * text.length : BUTTON_SIZE;
  const attributes = {
    class: `node-button only-${box.side}`,
    "data-action": action,
    "data-name": box.name,
    "aria-hidden": "true",
  };
  return svg(
    "g",
    { ...attributes, transform: `translate(${box.x + box.width - width - 5} ${box.y + y})` },
    svg("title", {}, label),
    svg("rect", { width, height: text ? 13 : BUTTON_SIZE, rx: text ? 6.5 : 4 }),
    text
      ? svg("text", { x: width / 2, y: 6.5 }, text)
      : svg("use", { href: `#icon-${action}`, x: 2, y: 2, width: 12, height: 12 }),
  );
}

/** @param {Api.Box} box @param {string} text @param {string} statusClass */
function createTag(box, text, statusClass) {
  const width = 10 + 6.4 * text.length;
  return svg(
    "g",
    { class: `tag ${statusClass}`, transform: `translate(8 ${box.height - 3})` },
    svg("rect", { width, height: 12, rx: 3 }),
    svg("text", { x: width / 2, y: 6 }, text.toUpperCase()),
  );
}

/** @param {Api.Box} box @param {string | null} culprit */
function createNode(box, culprit) {
  const { name, status, side, role, x, y, width, height, detail, more: hiddenNeighborCount } = box;
  const attributes = {
    class: joinClassNames("node", status, role, `only-${side}`),
    transform: `translate(${x} ${y})`,
    tabindex: 0,
    role: "button",
    "aria-description": status in STATUS_SYMBOLS && status,
    "data-action": role === "scope" ? "unfold" : "select",
    "data-name": name,
  };
  const rx = role === "source" ? 14 : 6;
  return [
    svg(
      "g",
      attributes,
      svg("rect", { class: "focus-ring", x: -3.5, y: -3.5, width: width + 7, height: height + 7, rx: rx + 3 }),
      svg("rect", { width, height, rx }, box.title !== name && role !== "scope" && svg("title", {}, name)),
      createTitle(box, 12.5),
      " ",
      svg("text", { class: "detail", x: 10, y: 26.5 }, detail),
      name === culprit ? createTag(box, "culprit", "diverges") : box.is_output && createTag(box, "output", "same"),
    ),
    box.foldable && createNodeButton(box, "unfold", "Unfold", 4),
    hiddenNeighborCount > 0 &&
      createNodeButton(box, "grow", "Show more neighbors", height - 6, `+${hiddenNeighborCount}`),
  ];
}

/** @param {Api.Box} box @param {string | null} culprit */
function createFrame(box, culprit) {
  const { name, status, side, x, y, width, height } = box;
  const title = createTitle(box, 13);
  Object.assign(title.dataset, { action: box.role === "scope" ? "fold" : "select", name });
  return [
    svg(
      "g",
      { class: joinClassNames("frame", status, `only-${side}`), transform: `translate(${x} ${y})`, "data-name": name },
      svg("rect", { width, height, rx: 10 }),
      title,
      name === culprit && createTag(box, "culprit", "diverges"),
    ),
    box.foldable && createNodeButton(box, "fold", "Fold", 5),
  ];
}

/** @param {Api.Edge} edge */
function createEdge({ source, target, side, label, points, tip, label_at }) {
  if (!tip || !points.length) return null;
  const [x, y] = points[points.length - 1];
  const [offsetX, offsetY] = [(tip[1] - y) * 0.45, (x - tip[0]) * 0.45];
  return svg(
    "g",
    { class: `edge only-${side}`, "data-source": source, "data-target": target },
    svg("path", { d: `M${points[0]}C${points.slice(1).join(" ")}` }),
    svg("polygon", { points: `${tip} ${x + offsetX},${y + offsetY} ${x - offsetX},${y - offsetY}` }),
    label_at && svg("text", { x: label_at[0] + 3, y: label_at[1] }, label),
  );
}

/** @param {Api.Graph} graph @param {string | null} culprit */
export function drawGraph({ frames, edges, nodes }, culprit) {
  const sortedNodes = nodes.toSorted((a, b) => a.y - b.y || a.x - b.x);
  return svg(
    "g",
    {},
    frames.map((box) => createFrame(box, nodes.some(({ name }) => name === culprit) ? null : culprit)),
    edges.map(createEdge),
    sortedNodes.map((box) => createNode(box, culprit)),
  );
}

/** @param {Element} root @param {string | null} name */
export function highlightSelection(root, name) {
  for (const element of root.querySelectorAll(".node, .frame, .edge")) {
    const { name: elementName, source, target } = /** @type {SVGElement} */ (element).dataset;
    element.classList.toggle("selected", name !== null && [elementName, source, target].includes(name));
  }
}
