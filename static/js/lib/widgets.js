// Reusable UI components.

import { ApiError } from "./api.js";
import { h, joinClassNames, svg, updateChildren } from "./dom.js";
import { formatSentence } from "./format.js";

/** @typedef {import("./dom.js").Child} Child */

/** @type {Record<string, string>} */
const ICON_ALIASES = {
  diverges: "close",
  failed: "warning",
  backend: "warning",
  unstable: "warning",
  cancelled: "stop",
};
/** @type {Record<string, string>} */
export const STATUS_SYMBOLS = { added: "+", removed: "−", changed: "~", fused: "»" };

/** @param {string} name An icon's name, or a check, verdict or status. */
export const createIcon = (name) =>
  svg("svg", { class: "icon", "aria-hidden": "true" }, svg("use", { href: `#icon-${ICON_ALIASES[name] ?? name}` }));

/** @param {string} state */
export const createBadge = (state) => h("span", { class: `badge ${state}` }, createIcon(state), state);

/** @param {string} check */
export const createCheckIcon = (check) =>
  h("span", { class: `status-text ${check}`, role: "img", title: check, "aria-label": check }, createIcon(check));

/** Return the state that the run's badge shows: its verdict, `drifts` or its status. @param {Api.RunSummary} run */
export function getRunState({ status, verdict, first_drift }) {
  if (status === "cancelled" && verdict === "unchecked") return status;
  return verdict === "agrees" && first_drift ? "drifts" : (verdict ?? status);
}

/** @param {string} name @param {string} label @param {() => unknown} onclick */
export const createIconButton = (name, label, onclick, className = "subtle") =>
  h("button", { type: "button", class: className, title: label, "aria-label": label, onclick }, createIcon(name));

/** @param {string} label @param {boolean} isPressed @param {() => unknown} onclick @param {string} [title] */
export const createToggleButton = (label, isPressed, onclick, title) =>
  h("button", { type: "button", "aria-pressed": String(isPressed), title, onclick }, label);

/**
 * @param {string} label
 * @param {Record<string, string>} choices
 * @param {string} selectedKey
 * @param {(key: string) => void} onSelect
 */
export function createSegmentedControl(label, choices, selectedKey, onSelect) {
  const buttons = Object.entries(choices).map(([key, text]) =>
    createToggleButton(text, key === selectedKey, () => onSelect(key)),
  );
  return h("div", { class: "segmented-control", role: "group", "aria-label": label }, buttons);
}

/**
 * @param {string} label
 * @param {[string, string][]} choices
 * @param {string} selectedKey
 * @param {import("./dom.js").Attributes} attributes
 */
export function createSelectField(label, choices, selectedKey, attributes = {}) {
  const options = choices.map(([value, text]) => h("option", { value, selected: value === selectedKey }, text));
  return h("label", { class: "field" }, label, h("select", attributes, options));
}

/** Return a `<dl>` of the `pairs` that have a value. @param {[string, Child][]} pairs */
export function createDefinitionList(pairs) {
  const definedPairs = pairs.filter(([, value]) => value || value === 0);
  return h(
    "dl",
    { class: "definition-list" },
    definedPairs.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
  );
}

/** @param {string} title @param {Child[]} children */
export const createCard = (title, ...children) =>
  h("section", { class: "card stack" }, h("h2", {}, title), ...children);

/** @param {Child[]} children */
export const createEmptyState = (...children) => h("p", { class: "empty" }, ...children);

/** @template T @typedef {{title: Child, cell: (row: T) => Child, className?: string, sort?: string}} Column */

/** @template T @param {Column<T>[]} columns @param {T[]} rows @param {(row: T) => boolean} isCurrent */
export function createTable(columns, rows, isCurrent = () => false, className = "") {
  const head = columns.map(({ title, className, sort }) =>
    h("th", { class: className, scope: "col", "aria-sort": sort }, title),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      { "aria-current": isCurrent(row) },
      columns.map(({ cell, className }) => h("td", { class: className }, cell(row))),
    ),
  );
  return h(
    "table",
    { class: joinClassNames("table", className) },
    h("thead", {}, h("tr", {}, head)),
    h("tbody", {}, body),
  );
}

/** Return an alert element for an ApiError. Any other `error` is a bug, and is rethrown. @param {unknown} error */
export function createErrorMessage(error) {
  if (!(error instanceof ApiError)) throw error;
  const { message, file, line, column, excerpt } = error.problem;
  const position = line ? h("strong", {}, `${file}, line ${line}, column ${column}: `) : null;
  const excerptElement = excerpt ? h("pre", { tabindex: 0 }, excerpt) : null;
  return h(
    "div",
    { class: "error-message", role: "alert" },
    position,
    position ? message : formatSentence(message),
    excerptElement,
  );
}

/**
 * Return a function that awaits a promise and renders its result into `element`, unless a later call supersedes it.
 * @param {HTMLElement} element
 * @param {(errorElement: HTMLElement) => void} showError
 */
export function createLoader(element, showError = (errorElement) => updateChildren(element, errorElement)) {
  let latestRequestId = 0;
  /** @template T @param {Promise<T>} promise @param {(data: T) => unknown} render */
  return async (promise, render) => {
    const requestId = ++latestRequestId;
    element.classList.add("loading");
    try {
      const data = await promise;
      if (requestId === latestRequestId) await render(data);
    } catch (error) {
      if (requestId === latestRequestId) showError(createErrorMessage(error));
    } finally {
      if (requestId === latestRequestId) element.classList.remove("loading");
    }
  };
}
