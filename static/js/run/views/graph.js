// The graph diff.

import { fetchCached } from "../../lib/api.js";
import { findClosest, h, svg, updateChildren } from "../../lib/dom.js";
import { formatCount, formatPlural } from "../../lib/format.js";
import {
  createEmptyState,
  createIconButton,
  createLoader,
  createSegmentedControl,
  createToggleButton,
  STATUS_SYMBOLS,
} from "../../lib/widgets.js";
import { getChangeQuery } from "../changes.js";
import { fetchChanges, getFocus } from "../context.js";
import { Camera } from "../graph/camera.js";
import { drawGraph, highlightSelection } from "../graph/renderer.js";
import { stepOverviews } from "../prefetch.js";
import { buildStepApiUrl, createLink, getSelectionQuery, navigate, route } from "../router.js";

/** @typedef {import("../context.js").Context} Context */

const MODES = { before: "Before", after: "After", overlay: "Overlay", split: "Side by side" };
const PAN_PIXELS = 80;
const ZOOM_FACTOR = 1.25;
const camera = new Camera();
const toolbar = h("div", { class: "toolbar row" });
const legend = h("div", { class: "legend row" });
const canvas = h("div", { class: "graph-canvas" });
const controls = h(
  "div",
  { class: "graph-controls row" },
  camera.minimap,
  h(
    "div",
    { class: "zoom" },
    createIconButton("plus", "Zoom in", () => camera.zoomBy(ZOOM_FACTOR), ""),
    createIconButton("minus", "Zoom out", () => camera.zoomBy(1 / ZOOM_FACTOR), ""),
    createIconButton("fit", "Fit the graph", () => camera.fitGraph(), ""),
  ),
);
/** @type {{context: Context, graph: Api.Graph, changes: Api.Changes, mode: string} | null} */
let state = null;
/** The node that was last folded, unfolded or expanded, which keeps its screen position. @type {string | null} */
let anchorName = null;
let isRevealRequested = false;
const load = createLoader(canvas, (errorElement) => {
  state = null;
  updateChildren(canvas, errorElement);
  updateChildren(toolbar);
  updateChildren(legend);
});

const getCurrentMode = () => Object.keys(MODES).find((mode) => mode === route.get("mode")) ?? "overlay";
/** @param {string} mode */
const setMode = (mode) => navigate({ mode: mode === "overlay" ? null : mode });

/** @param {Api.Graph} graph @param {string | null} boxName */
const findBox = ({ nodes, frames }, boxName) => [...frames, ...nodes].findLast(({ name }) => name === boxName);

/** @param {Context} context */
function getSubgraphQuery(context) {
  const [unfold, fold, grow] = ["unfold", "fold", "grow"].map(route.getAll);
  const [group, index] = ["group", "index"].map(route.getNumber);
  return { focus: getFocus(context), group, index, unfold, fold, grow, scopes: route.get("scopes") };
}

/** Return the query that pins the current focus, so that a new selection does not change the subgraph. */
const getPinnedFocusQuery = () => (state && !route.has("group") ? { focus: getFocus(state.context) ?? "" } : {});

/** @param {string | undefined} action @param {string} name */
function performAction(action, name) {
  /** @param {string} key */
  const getOtherNames = (key) => route.getAll(key).filter((other) => other !== name);
  if (action === "select") return navigate({ ...getPinnedFocusQuery(), ...getSelectionQuery(name) });
  anchorName = name;
  if (action === "grow") return navigate({ grow: [...route.getAll("grow"), name] });
  const [to, from] = action === "fold" ? ["fold", "unfold"] : ["unfold", "fold"];
  return navigate({ [to]: [...getOtherNames(to), name], [from]: getOtherNames(from) });
}

/** @param {Event} event */
function handleActivation(event) {
  const element = findClosest(event, "[data-action]");
  if (element?.dataset.name) performAction(element.dataset.action, element.dataset.name);
}

/**
 * Fold or unfold instruction `name`. If it has no children, fold its parent; if that hid it, unfold the parent.
 * @param {string | null | undefined} name
 */
function toggleFold(name) {
  const box = state && findBox(state.graph, name ?? null);
  const lastFolded = route.getAll("fold").at(-1);
  if (name && !box && lastFolded) performAction("unfold", lastFolded);
  if (!state || !box) return;
  const isOpen = state.graph.frames.some((frame) => frame.name === name);
  if (isOpen || box.foldable) performAction(isOpen ? "fold" : "unfold", box.name);
  else if (findBox(state.graph, box.parent)?.foldable) performAction("fold", box.parent);
}

/** Move `delta` changes forward, across groups, and wrap around at the ends. @param {number} delta */
function navigateChanges(delta) {
  if (!state?.changes.groups.length) return;
  const {
    graph,
    changes: { groups },
  } = state;
  if (!graph.change) return navigate(getChangeQuery(0, 0));
  const [group, index] = [graph.change[0], graph.change[1] + delta];
  if (index >= 0 && index < groups[group].instructions.length) return navigate(getChangeQuery(group, index));
  const next = (group + delta + groups.length) % groups.length;
  return navigate(getChangeQuery(next, delta > 0 ? 0 : groups[next].instructions.length - 1));
}

/** @param {Api.Graph} graph @param {Api.Changes} changes */
function createChangeNavigator({ change }, { groups }) {
  if (!groups.length) return h("span", { class: "muted truncate grow" }, "No changes in this step");
  const [group, index] = change ?? [];
  const changeCount = group === undefined ? 0 : groups[group].instructions.length;
  return h(
    "div",
    { class: "row compact toolbar-start" },
    createIconButton("left", "Previous change (p)", () => navigateChanges(-1)),
    createIconButton("right", "Next change (n)", () => navigateChanges(1)),
    group === undefined || index === undefined
      ? h("span", { class: "muted truncate" }, "No change selected")
      : [
          h("strong", { class: "truncate", title: groups[group].title }, groups[group].title),
          changeCount > 1 &&
            h(
              "span",
              { class: "muted nowrap" },
              index < 0
                ? `all ${formatCount(changeCount)}`
                : [
                    `${formatCount(index + 1)} of `,
                    createLink(
                      getChangeQuery(group, -1),
                      { title: "Show all changes of the group" },
                      h("u", {}, formatCount(changeCount)),
                    ),
                  ],
            ),
        ],
  );
}

/** @param {NonNullable<typeof state>} now */
function renderToolbarAndLegend({ context, graph, changes, mode }) {
  updateChildren(
    toolbar,
    createChangeNavigator(graph, changes),
    graph.scopes !== null &&
      createToggleButton(
        "Scopes",
        graph.scopes,
        () => navigate({ scopes: String(!state?.graph.scopes) }),
        "Group by name scope",
      ),
    createSegmentedControl("Snapshots shown", MODES, mode, setMode),
  );
  const omitted = graph.omitted ? `; ${formatCount(graph.omitted)} more did not fit` : "";
  updateChildren(
    legend,
    h(
      "span",
      { class: "row compact" },
      Object.entries(STATUS_SYMBOLS).map(([status, sign]) =>
        h("span", { class: `status-label ${status}` }, `${sign} ${status}`),
      ),
    ),
    h(
      "span",
      { class: "truncate grow" },
      `${formatPlural(graph.nodes.length, "node")} of ${formatPlural(graph.total, "instruction")}${omitted}`,
    ),
    ["svg", "dot"].map((format) => {
      const href = buildStepApiUrl(context.step.index, `graph.${format}`, getSubgraphQuery(context));
      return h("a", { href, download: `step-${context.step.index}.${format}` }, `Export ${format.toUpperCase()}`);
    }),
  );
}

/** @param {NonNullable<typeof state>} now */
function drawPanes({ context: { report, step }, graph, mode }) {
  const finding = report.first_divergence ?? report.first_backend_fault ?? report.first_instability;
  const culprit = finding?.step === step.index ? finding.name : null;
  const sides = mode === "split" ? ["before", "after"] : [mode];
  const panes = sides.map((side) =>
    svg("svg", { role: "group", "aria-label": `Graph, ${side}` }, drawGraph(graph, culprit)),
  );
  canvas.replaceChildren(
    ...sides.map((side, index) =>
      h("div", { class: `pane ${side}` }, panes[index], side !== "overlay" && h("span", { class: "label" }, side)),
    ),
    graph.nodes.length ? controls : createEmptyState("This snapshot has no instructions to draw."),
  );
  camera.attachGraph(graph, panes);
}

/** @param {NonNullable<typeof state>} newState */
function renderGraph(newState) {
  const [previousState, { graph, context, mode }] = [state, newState];
  state = newState;
  renderToolbarAndLegend(newState);
  const selected = findBox(graph, context.selected);
  if (previousState?.graph !== graph || previousState.mode !== mode) drawPanes(newState);
  highlightSelection(canvas, context.selected);
  const [oldAnchor, newAnchor] = [
    previousState && findBox(previousState.graph, anchorName),
    findBox(graph, anchorName),
  ];
  anchorName = null;
  if (previousState?.graph === graph && (previousState.mode === "split") === (mode === "split")) {
    camera.updateViewBox();
    if (selected && (isRevealRequested || previousState.context.selected !== context.selected))
      camera.revealArea(selected);
  } else if (oldAnchor && newAnchor) camera.keepScreenPosition(oldAnchor, newAnchor);
  else camera.focusAreas(graph.centre.flatMap((name) => findBox(graph, name) ?? []));
  isRevealRequested = false;
}

/**
 * Show the input's `graph` in `container` until step 0 has been executed.
 * @param {HTMLElement} container
 * @param {Api.Graph} graph
 */
export function showPreview(container, graph) {
  if (container.firstChild === canvas) return;
  const pane = svg("svg", { role: "group", "aria-label": "Graph of the input" }, drawGraph(graph, null));
  canvas.replaceChildren(h("div", { class: "pane overlay" }, pane), controls);
  container.replaceChildren(canvas);
  camera.attachGraph(graph, [pane]);
  camera.focusAreas(graph.centre.flatMap((name) => findBox(graph, name) ?? []));
}

canvas.onclick = handleActivation;
canvas.ondblclick = (event) => {
  const name = findClosest(event, ".node[data-action=select]")?.dataset.name;
  if (name && state && findBox(state.graph, name)?.foldable) toggleFold(name);
};
canvas.onkeydown = (event) => {
  if (event.key === "Enter" || event.key === " ") handleActivation(event);
};
canvas.addEventListener("focusin", (event) => {
  const box = state && findBox(state.graph, findClosest(event, ".node:focus-visible")?.dataset.name ?? null);
  if (box) camera.revealArea(box);
});
new ResizeObserver(() => camera.updateViewBox()).observe(canvas);

/** @type {import("../context.js").View} */
export const graphView = {
  title: "Graph",
  elements: [toolbar, canvas, legend],
  getJsonUrl: (context) => buildStepApiUrl(context.step.index, "graph", getSubgraphQuery(context)),
  requestReveal: () => void (isRevealRequested = true),
  getPinQuery: (name) => (state && findBox(state.graph, name) ? getPinnedFocusQuery() : null),
  update(context) {
    const [url, { index }] = [this.getJsonUrl(context), context.step];
    const prefetched = url === buildStepApiUrl(index, "graph") && stepOverviews.get(index)?.graph;
    const responses = Promise.all([prefetched || fetchCached(url), fetchChanges(index)]);
    return load(responses, ([graph, changes]) => renderGraph({ context, graph, changes, mode: getCurrentMode() }));
  },
  shortcuts: [
    [["n", "p"], "Next, previous change", (key) => navigateChanges(key === "n" ? 1 : -1)],
    [
      ["b", "a", "o", "s"],
      "Before, after, overlay, side by side",
      (key) => setMode(Object.keys(MODES)["baos".indexOf(key)]),
    ],
    [["x"], "Fold or unfold the selection", () => toggleFold(state?.context.selected)],
    [["g"], "Show more neighbors", () => state?.context.selected && performAction("grow", state.context.selected)],
    [["+", "-"], "Zoom", (key) => camera.zoomBy(key === "+" ? ZOOM_FACTOR : 1 / ZOOM_FACTOR)],
    [["f"], "Fit the graph", () => camera.fitGraph()],
    [
      ["ArrowLeft", "ArrowUp", "ArrowDown", "ArrowRight"],
      "Pan",
      (key) =>
        camera.panBy(
          PAN_PIXELS * ({ ArrowLeft: -1, ArrowRight: 1 }[key] ?? 0),
          PAN_PIXELS * ({ ArrowUp: -1, ArrowDown: 1 }[key] ?? 0),
        ),
    ],
  ],
};
