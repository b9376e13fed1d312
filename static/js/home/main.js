// The home page, with its list of recent runs.

import { buildApiUrl, isActive, ROOT, sendRequest, updateQueryString } from "../lib/api.js";
import { cancelRun, deleteRun, renameRun } from "../lib/dialogs.js";
import { getById, getInputById, h, updateChildren } from "../lib/dom.js";
import { formatCount, formatDateTime } from "../lib/format.js";
import {
  createBadge,
  createEmptyState,
  createIconButton,
  createLoader,
  createTable,
  getRunState,
} from "../lib/widgets.js";
import { WHILE_AT_HOME } from "./run-page.js";
import { setUpUpload } from "./upload.js";

const [MIN_PAGE_SIZE, MAX_PAGE_SIZE] = [8, 500];
const [POLL_MILLISECONDS, IDLE_POLL_MILLISECONDS] = [700, 3000];
const [recentSection, searchInput] = [getById("recent"), getInputById("search")];
const load = createLoader(getById("runs"));
const params = new URLSearchParams(location.search);
let offset = Math.max(0, parseInt(params.get("offset") ?? "") || 0);
let limit = Math.min(Math.max(MIN_PAGE_SIZE, parseInt(params.get("limit") ?? "") || 0), MAX_PAGE_SIZE);
let pollTimer = 0;

/** @type {import("../lib/widgets.js").Column<Api.RunSummary>[]} */
const COLUMNS = [
  { title: "Verdict", cell: (run) => createBadge(getRunState(run)) },
  { title: "Name", className: "truncate", cell: (run) => h("a", { href: ROOT + run.url, title: run.name }, run.name) },
  { title: "Finding", className: "truncate muted", cell: (run) => h("span", { title: run.reason }, run.reason) },
  { title: "Started", className: "truncate muted", cell: (run) => formatDateTime(run.created) },
  {
    title: h("span", { class: "visually-hidden" }, "Actions"),
    cell: (run) => [
      createIconButton("edit", `Rename ${run.name}`, () => renameRun(run).then(() => refreshRuns())),
      isActive(run)
        ? createIconButton("stop", `Cancel ${run.name}`, () => cancelRun(run).then(() => refreshRuns()))
        : createIconButton("delete", `Delete ${run.name}`, () => deleteRun(run).then(() => refreshRuns())),
    ],
  },
];

/**
 * Return `runs` with the newest upload first, and each upload's runs ordered by `position`.
 * @param {Api.RunSummary[]} runs
 */
const sortByUpload = (runs) =>
  [...runs.entries()].sort(([i, a], [j, b]) => i + a.position - (j + b.position) || j - i).map(([, run]) => run);

/** @param {Api.RunPage} page */
function renderRuns({ runs, total, next_offset }) {
  if (WHILE_AT_HOME.signal.aborted) return;
  if (offset && !runs.length) return refreshRuns(0);
  recentSection.hidden = !total && !searchInput.value;
  updateChildren(
    getById("runs"),
    total
      ? createTable(COLUMNS, sortByUpload(runs), undefined, "run-table")
      : createEmptyState("No run name matches the search."),
  );
  updateChildren(
    getById("pagination"),
    total > limit && [
      h(
        "span",
        { class: "muted grow" },
        `${formatCount(offset + 1)} to ${formatCount(offset + runs.length)} of ${formatCount(total)}`,
      ),
      h("button", { disabled: !offset, onclick: () => refreshRuns(Math.max(0, offset - limit)) }, "Newer"),
      h("button", { disabled: next_offset === null, onclick: () => refreshRuns(offset + limit) }, "Older"),
    ],
  );
  scheduleRefresh(runs.some(isActive) ? POLL_MILLISECONDS : IDLE_POLL_MILLISECONDS);
}

/** Refresh the list after `delay` milliseconds, or once the page is visible again. @param {number} delay */
function scheduleRefresh(delay) {
  clearTimeout(pollTimer);
  pollTimer = setTimeout(() => (document.hidden ? scheduleRefresh(delay) : refreshRuns()), delay);
}

/** @returns {Promise<void>} */
async function refreshRuns(newOffset = offset) {
  if (WHILE_AT_HOME.signal.aborted) return;
  clearTimeout(pollTimer);
  offset = newOffset;
  const query = {
    search: searchInput.value || null,
    offset: offset || null,
    limit: limit > MIN_PAGE_SIZE ? limit : null,
  };
  history.replaceState(null, "", location.pathname + updateQueryString(params, query));
  const page = sendRequest(buildApiUrl("/runs", { ...query, limit }));
  page.catch(() => {
    recentSection.hidden = false;
    scheduleRefresh(IDLE_POLL_MILLISECONDS);
  });
  return load(page, renderRuns);
}

searchInput.value = params.get("search") ?? "";
searchInput.oninput = () => refreshRuns(0);
addEventListener("pageshow", () => refreshRuns());
setUpUpload(async (runCount) => {
  limit = Math.max(MIN_PAGE_SIZE, runCount);
  searchInput.value = "";
  await refreshRuns(0);
  recentSection.scrollIntoView({ block: "nearest" });
});
