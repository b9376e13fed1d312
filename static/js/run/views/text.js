// The text diff.

import { fetchCached } from "../../lib/api.js";
import { findClosest, h, joinClassNames, updateChildren } from "../../lib/dom.js";
import { formatCount } from "../../lib/format.js";
import { highlightLine } from "../../lib/highlight.js";
import {
  createIconButton,
  createLoader,
  createSegmentedControl,
  createToggleButton,
  STATUS_SYMBOLS,
} from "../../lib/widgets.js";
import { fetchChanges, getFocus } from "../context.js";
import {
  buildStepApiUrl,
  createLink,
  getSelectionQuery,
  navigate,
  replaceUrl,
  route,
  toggleParameter,
} from "../router.js";
import { PAGE_ROWS, VirtualList } from "../virtual-list.js";

/** @typedef {import("../context.js").Context} Context */

const SCROLL_MARGIN_ROWS = 4;
const toolbar = h("div", { class: "toolbar row" });
const virtualList = new VirtualList("Text diff", buildRow);
const body = h("div", { class: "view" });
/** @type {{context: Context, diff: Api.TextDiff, key: string} | null} */
let state = null;
const load = createLoader(body, (errorElement) => {
  state = null;
  updateChildren(body, errorElement);
});

const isSplit = () => route.has("split");

/** @param {Api.Line | null} line @param {(number | null)[]} numbers */
function createLine(line, numbers) {
  if (!line) return h("div", { class: "line blank" });
  const { kind, name, text, marks } = line;
  return h(
    "div",
    {
      class: joinClassNames("line", kind, name !== null && name === state?.context.selected && "selected"),
      "data-name": name,
    },
    numbers.map((number) => h("span", { class: "line-number" }, number)),
    h("span", { class: "status-symbol" }, STATUS_SYMBOLS[kind]),
    h("span", { class: "code" }, highlightLine(text, marks)),
  );
}

/** @param {Api.Line} line */
function buildRow(line) {
  const { kind, before, after, opposite } = line;
  if (kind === "gap") return h("div", {}, h("div", { class: "line gap", "data-line": after }, `Show ${line.text}`));
  if (!isSplit()) return h("div", {}, createLine(line, [before, after]));
  const [left, right] = kind === "removed" ? [line, null] : [opposite ?? (kind === "same" ? line : null), line];
  return h("div", {}, createLine(left, [left?.before ?? null]), createLine(right, [after]));
}

/** @param {string | null} locate */
const getDiffQuery = (locate) => ({
  metadata: route.has("bare") ? false : null,
  whole: route.has("whole") || null,
  split: isSplit() || null,
  against: route.get("against"),
  locate,
});

/** Return the instruction that the URL selects, by name or by change group. @param {Context} context */
async function resolveTargetInstruction(context) {
  const group = route.getNumber("group");
  if (group === null) return getFocus(context);
  const changes = await fetchChanges(context.step.index);
  return changes.groups[group]?.instructions[Math.max(0, route.getNumber("index") ?? 0)] ?? null;
}

/** @param {number} direction */
function navigateHunks(direction) {
  const [hunks, currentRow] = [state?.diff.hunks ?? [], virtualList.firstVisibleIndex + SCROLL_MARGIN_ROWS];
  const next = direction > 0 ? hunks.find((row) => row > currentRow) : hunks.findLast((row) => row < currentRow);
  if (next !== undefined) virtualList.scrollTo(next - SCROLL_MARGIN_ROWS);
}

/** @param {Context} context @param {Api.TextDiff} diff */
function showToolbar({ step }, { added, removed }) {
  const summary =
    added + removed
      ? [
          h("strong", { class: "status-text added" }, `+${formatCount(added)}`),
          " ",
          h("strong", { class: "status-text removed" }, `−${formatCount(removed)}`),
          " lines",
        ]
      : "No line changed";
  updateChildren(
    toolbar,
    h(
      "div",
      { class: "row compact toolbar-start" },
      createIconButton("up", "Previous change (p)", () => navigateHunks(-1)),
      createIconButton("down", "Next change (n)", () => navigateHunks(1)),
      h(
        "span",
        { class: "truncate" },
        summary,
        route.has("against") && [
          " against the other run · ",
          createLink({ view: "compare", against: null }, {}, h("u", {}, "back")),
        ],
      ),
    ),
    createToggleButton("Whole file", route.has("whole"), () => toggleParameter("whole")),
    createToggleButton("Hide metadata", route.has("bare"), () => toggleParameter("bare")),
    createSegmentedControl(
      "Layout",
      { unified: "Unified", split: "Side by side" },
      isSplit() ? "split" : "unified",
      (layout) => navigate({ split: layout === "split" ? "1" : null }),
    ),
    h(
      "a",
      { href: buildStepApiUrl(step.index, "ir"), download: step.snapshot ?? `step-${step.index}.txt` },
      "Download",
    ),
  );
}

/** @param {Context} context */
async function fetchDiff(context) {
  const query = getDiffQuery(await resolveTargetInstruction(context));
  /** @param {import("../router.js").Query} page @returns {Promise<Api.TextDiff>} */
  const fetchPage = (page) => fetchCached(buildStepApiUrl(context.step.index, "diff", { ...query, ...page }));
  const key = buildStepApiUrl(context.step.index, "diff", query);
  const diff = state?.key === key ? state.diff : await fetchPage({ line: route.getNumber("line"), limit: 0 });
  return { key, diff, fetchPage };
}

/** @param {Context} context @param {Awaited<ReturnType<typeof fetchDiff>>} fetched */
function renderDiff(context, { key, diff, fetchPage }) {
  const previousState = state;
  state = { context, diff, key };
  showToolbar(context, diff);
  if (previousState?.key === key)
    return previousState.context.selected !== context.selected && virtualList.rerenderRows();
  if (body.firstChild !== virtualList.element) body.replaceChildren(virtualList.element);
  const width = `calc(${diff.widest + 24}ch + ${isSplit() ? 50 : 0}cqw)`;
  virtualList.reset(
    diff.total,
    diff.lines,
    width,
    async (offset) => (await fetchPage({ offset, limit: PAGE_ROWS })).rows,
  );
  const row = diff.located ?? diff.hunks[0] ?? 0;
  return virtualList.scrollTo(route.has("line") ? row : row - SCROLL_MARGIN_ROWS);
}

virtualList.element.onclick = (event) => {
  const { name, line } = findClosest(event, ".line")?.dataset ?? {};
  if (line) navigate({ whole: "1", line: Math.max(1, Number(line) - SCROLL_MARGIN_ROWS) });
  else if (name && state && getSelection()?.isCollapsed) {
    navigate({ ...getSelectionQuery(name), ...(!route.has("group") && { focus: getFocus(state.context) ?? "" }) });
  }
};
virtualList.onScrollEnd = () => {
  const row = virtualList.getRow(virtualList.firstVisibleIndex);
  if (row?.after && route.view === "text" && !body.classList.contains("loading")) replaceUrl({ line: row.after });
};
// A detached element loses its scroll position, so the next update must scroll again.
new ResizeObserver(() => body.isConnected || (state = null)).observe(body);

/** @type {import("../context.js").View} */
export const textView = {
  title: "Text",
  elements: [toolbar, body],
  getJsonUrl: (context) => buildStepApiUrl(context.step.index, "diff", getDiffQuery(getFocus(context))),
  update: (context) => load(fetchDiff(context), (fetched) => renderDiff(context, fetched)),
  requestReveal: () => void (state = null),
  shortcuts: [
    [["ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight"], "Scroll", (key) => virtualList.scrollByKey(key)],
    [["PageUp", "PageDown", "Home", "End"], "Scroll by a page, or to an end", (key) => virtualList.scrollByKey(key)],
    [["n", "p"], "Next, previous change", (key) => navigateHunks(key === "n" ? 1 : -1)],
    [["s"], "Unified or side by side", () => toggleParameter("split")],
    [["w"], "The whole file, or only changes", () => toggleParameter("whole")],
    [["m"], "Hide or show metadata", () => toggleParameter("bare")],
  ],
};
