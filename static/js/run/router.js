// Client-side routing. The URL encodes the whole view state: the step in its path, and the rest in its query.

import { buildApiUrl, updateQueryString } from "../lib/api.js";
import { findClosest, h } from "../lib/dom.js";

/** @typedef {import("../lib/api.js").Query} Query `step` goes in the path; null removes a key. */

const PATH = /^(.*\/runs\/([^/]+))(?:\/steps\/(\d+))?$/;
const [, RUN_PAGE, RUN_ID] = PATH.exec(location.pathname) ?? [];
export { RUN_ID };

/** Clears the parameters that select a subgraph or a line, so that the view centers on the selection. */
export const RESET_VIEW_QUERY = {
  focus: null,
  group: null,
  index: null,
  unfold: null,
  fold: null,
  grow: null,
  line: null,
};

let parsed = { search: "", params: new URLSearchParams() };

/** Return the current URL's query, which the caller must not modify. */
function getSearchParams() {
  const { search } = location;
  if (search !== parsed.search) parsed = { search, params: new URLSearchParams(search) };
  return parsed.params;
}

/** @param {string | null | undefined} text */
const parseInteger = (text) => (text && /^-?\d+$/.test(text) ? Number(text) : null);

export const route = {
  get step() {
    return parseInteger(PATH.exec(location.pathname)?.[3]);
  },
  get view() {
    return route.get("view") ?? (route.step === null ? "overview" : "graph");
  },
  /** @param {string} key */
  get: (key) => getSearchParams().get(key),
  /** @param {string} key */
  has: (key) => getSearchParams().has(key),
  /** @param {string} key */
  getAll: (key) => getSearchParams().getAll(key),
  /** @param {string} key */
  getNumber: (key) => parseInteger(getSearchParams().get(key)),
};

/** Return the current URL with `changes` applied. @param {Query} changes */
export function buildPageUrl({ step = route.step, view = route.view, ...changes }) {
  const isDefaultView = view === (step === null ? "overview" : "graph");
  return (
    RUN_PAGE +
    (step === null ? "" : `/steps/${step}`) +
    updateQueryString(new URLSearchParams(location.search), { ...changes, view: isDefaultView ? null : view })
  );
}

/** @param {string} url */
function pushUrl(url) {
  if (url !== location.pathname + location.search) history.pushState(null, "", url);
  dispatchEvent(new Event("popstate"));
}

/** @param {Query} changes */
export const navigate = (changes) => pushUrl(buildPageUrl(changes));

/** Apply `changes` to the URL without rendering and without a new history entry. @param {Query} changes */
export const replaceUrl = (changes) => history.replaceState(null, "", buildPageUrl(changes));

/** @param {string} key */
export const toggleParameter = (key) => navigate({ [key]: route.has(key) ? null : "1" });

/**
 * @param {Query} changes
 * @param {import("../lib/dom.js").Attributes} attributes
 * @param {import("../lib/dom.js").Child[]} children
 */
export const createLink = (changes, attributes, ...children) =>
  h("a", { href: buildPageUrl(changes), ...attributes }, ...children);

/**
 * Return the query that goes to `step` and keeps the selection. `since` is the step in which it was made.
 * @param {number} step
 * @returns {Query}
 */
export function getStepQuery(step) {
  const since = route.has("sel") ? (route.getNumber("since") ?? route.step) : null;
  const view = ["overview", "compare"].includes(route.view) ? "graph" : route.view;
  return { ...RESET_VIEW_QUERY, step, view, against: null, since: since === step ? null : since };
}

/** @param {string | null} name @returns {Query} */
export const getSelectionQuery = (name) => ({
  sel: name,
  since: null,
  at: null,
  axes: null,
  part: null,
  turn: null,
  ordinary: null,
});

/**
 * Return the query that selects instruction `name` and centers the view on it.
 * @param {string | null} name
 * @returns {Query}
 */
export const getInstructionQuery = (name) => ({ ...RESET_VIEW_QUERY, ...getSelectionQuery(name) });

/** @param {string} path @param {Query} query */
export const buildRunApiUrl = (path = "", query = {}) => buildApiUrl(`/runs/${RUN_ID}${path}`, query);

/** @param {number} step @param {string} path @param {Query} query */
export const buildStepApiUrl = (step, path, query = {}) => buildRunApiUrl(`/steps/${step}/${path}`, query);

addEventListener("click", (event) => {
  const href = findClosest(event, "a")?.getAttribute("href");
  if (!href?.startsWith(RUN_PAGE) || event.button || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  pushUrl(href);
});
