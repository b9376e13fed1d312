// DOM construction. Strings always become text nodes, so user text is never parsed as markup.

/** @typedef {Node | string | number | null | undefined | false} Leaf */
/** @typedef {Leaf | Leaf[] | (Leaf | Leaf[])[]} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Attributes */

const FOCUSABLE = "a, button, input, select, [tabindex]";

/** @param {Child[]} children */
function toNodes(children) {
  const present = children.flat(2).filter((child) => child !== null && child !== undefined && child !== false);
  return present.map((child) => (child instanceof Node ? child : new Text(String(child))));
}

/** @template {Element} T @param {T} element @param {Attributes} attributes @param {Child[]} children */
function initializeElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value === true && !name.startsWith("aria-")) element.setAttribute(name, "");
    else if (value || value === 0 || value === "") element.setAttribute(name, String(value));
  }
  for (const node of toNodes(children)) element.append(node);
  return element;
}

/**
 * Create an HTML element (hyperscript). A function in `attributes` becomes an event listener.
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return initializeElement(document.createElement(tag), attributes, children);
}

/** @template {keyof SVGElementTagNameMap} K @param {K} tag @param {Attributes} attributes @param {Child[]} children */
export function svg(tag, attributes = {}, ...children) {
  return initializeElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * Replace the children of `parent` unless they equal `children`, and restore keyboard focus by index.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function updateChildren(parent, ...children) {
  const nodes = toNodes(children);
  const oldNodes = parent.childNodes;
  if (oldNodes.length === nodes.length && nodes.every((node, index) => node.isEqualNode(oldNodes[index]))) return;
  const active = document.activeElement;
  const focusIndex = active && parent.contains(active) ? [...parent.querySelectorAll(FOCUSABLE)].indexOf(active) : -1;
  parent.replaceChildren(...nodes);
  if (focusIndex < 0) return;
  const focusTarget = active?.isConnected ? active : parent.querySelectorAll(FOCUSABLE)[focusIndex];
  /** @type {HTMLElement | undefined} */ (focusTarget)?.focus({ preventScroll: true });
}

/** @param {string} id */
export const getById = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} id */
export const getInputById = (id) => /** @type {HTMLInputElement} */ (getById(id));

/** @param {(string | false | null | undefined)[]} names */
export const joinClassNames = (...names) => names.filter(Boolean).join(" ");

/**
 * Return the nearest ancestor of the event's target that matches `selector`, or null.
 * @param {Event} event
 * @param {string} selector
 */
export function findClosest({ target }, selector) {
  return /** @type {HTMLElement | null} */ (target instanceof Element ? target.closest(selector) : null);
}
