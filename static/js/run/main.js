// The run page: polls the report, and renders the view that the URL selects.

import { ApiError, fetchCached, isActive, sendRequest } from "../lib/api.js";
import { cancelRun, renameRun } from "../lib/dialogs.js";
import { getById, getInputById, h, updateChildren } from "../lib/dom.js";
import { createEmptyState, createErrorMessage, createIcon } from "../lib/widgets.js";
import { showChanges } from "./changes.js";
import { getVerdictStep, isNoOpStep, resolveSelection } from "./context.js";
import { clearSelection, getRevealQuery, selectNeighbor, showInspector } from "./inspector.js";
import { showPasses } from "./pass-list.js";
import { prefetchSteps } from "./prefetch.js";
import {
  buildRunApiUrl,
  createLink,
  getInstructionQuery,
  getStepQuery,
  navigate,
  RESET_VIEW_QUERY,
  route,
  toggleParameter,
} from "./router.js";
import { setUpSearch } from "./search.js";
import { registerShortcuts, showHelp } from "./shortcuts.js";
import { getCulpritQuery, showPollError, showVerdict } from "./verdict.js";
import { showPreview } from "./views/graph.js";
import { TABS, VIEWS } from "./views/index.js";

const POLL_MILLISECONDS = 300;
const RETRY_MILLISECONDS = 3000;
const viewContainer = getById("view");
/** @type {Api.Report} */
let report;
/** @type {import("./context.js").Context | undefined} */
let context;
let latestRenderId = 0;
let pollTimer = 0;

const getCurrentView = () => (Object.hasOwn(VIEWS, route.view) ? VIEWS[route.view] : VIEWS.graph);
const getCurrentStep = () => route.step ?? getVerdictStep(report) ?? 0;

/** Return the query that switches to `view`, centered on the selection if there is one. @param {string} view */
function getViewQuery(view) {
  const step = view === "overview" ? route.step : getCurrentStep();
  return { ...(route.has("sel") ? RESET_VIEW_QUERY : { line: null }), view, step, against: null };
}

function renderLayout() {
  const { name, module, device, target } = report;
  document.title = `${route.step === null ? "" : `${report.steps[route.step]?.pass ?? "…"} · `}${name} · Passlens`;
  getById("name").textContent = name;
  getById("run-config").textContent = module
    ? `${name.includes(module) ? "" : `${module} · `}on ${device} as ${target}`
    : "";
  updateChildren(
    getById("actions"),
    isActive(report) &&
      h("button", { onclick: () => cancelRun(report).then(pollReport) }, createIcon("stop"), "Cancel"),
    Object.entries(VIEWS)
      .filter(([key]) => !TABS.includes(key))
      .map(([key, { title }]) => createLink(getViewQuery(key), { class: "button" }, createIcon(key), title)),
    !isActive(report) &&
      h("a", { class: "button", href: buildRunApiUrl("/export"), download: true }, createIcon("download"), "Export"),
  );
  const tabs = TABS.filter((key) => key !== "files" || report.attachments.length);
  updateChildren(
    getById("tabs"),
    tabs.map((key) =>
      createLink(getViewQuery(key), { class: "tab", "aria-current": key === route.view && "page" }, VIEWS[key].title),
    ),
  );
  showVerdict(report);
  showPasses(report);
}

/** @param {boolean} isInputGraph @param {number} renderId */
async function renderMissingStep(isInputGraph, renderId) {
  /** @type {Api.Graph | null} */
  const preview =
    isInputGraph && isActive(report) ? await fetchCached(buildRunApiUrl("/preview")).catch(() => null) : null;
  if (renderId !== latestRenderId) return;
  viewContainer.classList.toggle("loading", !preview?.nodes.length && isActive(report));
  if (preview?.nodes.length) showPreview(viewContainer, preview);
  else
    updateChildren(
      viewContainer,
      createEmptyState(isActive(report) ? "This step has not been reached yet." : "The run has no such step."),
    );
}

async function renderPage() {
  if (!report) return;
  const [renderId, view, step] = [++latestRenderId, getCurrentView(), report.steps[getCurrentStep()]];
  renderLayout();
  if (step) viewContainer.classList.remove("loading");
  getById("sidebar").hidden = !step || Boolean(view.isFullWidth) || route.has("wide");
  getById("toggle-sidebar").hidden = Boolean(view.isFullWidth);
  getById("toggle-sidebar").ariaPressed = String(route.has("wide"));
  getInputById("search").disabled = !step;
  if (!step) return renderMissingStep(view === VIEWS.graph && getCurrentStep() === 0, renderId);
  viewContainer.ariaBusy = "true";
  const selected = await resolveSelection(report, step.index);
  if (renderId !== latestRenderId) return;
  context = { report, step, selected };
  if (viewContainer.firstChild !== view.elements[0]) viewContainer.replaceChildren(...view.elements);
  getById("json-link").setAttribute("href", view.getJsonUrl(context));
  const updated = view.update(context);
  if (!view.isFullWidth) await Promise.all([showChanges(context), updated]);
  // The inspector renders after the view, because its links depend on which nodes the view has drawn.
  if (!view.isFullWidth && renderId === latestRenderId) await showInspector(context, view);
  await updated;
  if (renderId !== latestRenderId) return;
  viewContainer.ariaBusy = "false";
  prefetchSteps(context);
}

async function pollReport() {
  let delay = POLL_MILLISECONDS;
  try {
    const fetchedReport = await sendRequest(buildRunApiUrl());
    const hasChanged = JSON.stringify(fetchedReport) !== JSON.stringify(report);
    report = fetchedReport;
    if (hasChanged) renderPage();
    else showVerdict(report);
    if (!isActive(report)) return;
  } catch (error) {
    showPollError(createErrorMessage(error));
    if (error instanceof ApiError && error.status === 404) return;
    delay = RETRY_MILLISECONDS;
  }
  clearTimeout(pollTimer);
  pollTimer = setTimeout(pollReport, delay);
}

/** Go to the next (`j`) or previous (`k`) step. A lowercase `key` skips no-op steps. @param {string} key */
function navigateSteps(key) {
  const currentIndex = route.step ?? 0;
  const candidates = report.steps.filter((step) => key === key.toUpperCase() || !isNoOpStep(report, step));
  const next =
    key.toLowerCase() === "j"
      ? candidates.find(({ index }) => index > currentIndex)
      : candidates.findLast(({ index }) => index < currentIndex);
  if (next) navigate(getStepQuery(next.index));
}

function showAllShortcuts() {
  const viewGroups = Object.values(VIEWS).flatMap(({ title, shortcuts }) => (shortcuts ? [{ title, shortcuts }] : []));
  showHelp([{ title: "All views", shortcuts: SHORTCUTS }, ...viewGroups]);
}

/** @type {import("./context.js").Shortcut[]} */
const SHORTCUTS = [
  [["j", "k"], "Next, previous pass that changed something", navigateSteps],
  [["J", "K"], "Next, previous pass", navigateSteps],
  [["c"], "Go to the culprit", () => navigate(getCulpritQuery(report) ?? {})],
  [TABS.map((_, index) => `${index + 1}`), "Choose a view", (key) => navigate(getViewQuery(TABS[Number(key) - 1]))],
  [["/"], "Find an instruction", () => getInputById("search").select()],
  [
    ["u", "d"],
    "Up to an operand, down to a user",
    (key) => selectNeighbor(getCurrentView(), key === "u" ? "operands" : "users"),
  ],
  [["Escape"], "Clear the selection", () => context && clearSelection(context)],
  [["e"], "Edit and run again", () => navigate(getViewQuery("edit"))],
  [["i"], "Show or hide no-op passes", () => toggleParameter("idle")],
  [["]"], "Hide or show the sidebar", () => toggleParameter("wide")],
  [["t"], "Toggle the theme", () => getById("theme").click()],
  [["?"], "Show the shortcuts", showAllShortcuts],
];

getById("toggle-sidebar").onclick = () => toggleParameter("wide");
getById("help").onclick = showAllShortcuts;
getById("rename").onclick = () => renameRun(report).then(pollReport);
setUpSearch(getCurrentStep, (name) => {
  const view = getCurrentView();
  view.requestReveal?.();
  navigate(
    view.isFullWidth
      ? { ...getInstructionQuery(name), view: "graph", step: getCurrentStep() }
      : getRevealQuery(view, name),
  );
});
registerShortcuts(() => (report ? [...(getCurrentView().shortcuts ?? []), ...SHORTCUTS] : []));
addEventListener("popstate", renderPage);
pollReport();
