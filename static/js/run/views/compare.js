// Compares this run with another: their aligned passes, and the first step at which they differ.

import { buildApiUrl, isActive, ROOT, sendRequest } from "../../lib/api.js";
import { h, updateChildren } from "../../lib/dom.js";
import { formatCount, formatDateTime, formatRelativeError, formatSentence } from "../../lib/format.js";
import {
  createBadge,
  createCard,
  createCheckIcon,
  createDefinitionList,
  createEmptyState,
  createIcon,
  createLoader,
  createTable,
  getRunState,
} from "../../lib/widgets.js";
import { createInstructionLink, createSourceLabel } from "../findings.js";
import { buildRunApiUrl, createLink, navigate, RESET_VIEW_QUERY, route, RUN_ID } from "../router.js";

const MAX_RUN_OPTIONS = 200;
const toolbar = h("div", { class: "toolbar row" });
const panel = h("div", { class: "content-panel stack", tabindex: 0, role: "region", "aria-label": "Comparison" });
const [load, loadRunOptions] = [createLoader(panel), createLoader(toolbar)];

/** Return the id of the other run. The default is the run that this one was edited from. @param {Api.Report} report */
const getOtherRunId = ({ origin }) => route.get("with") ?? origin?.split(":")[0] ?? null;

/** @param {Api.RunPage} page @param {string | null} otherRunId */
function renderRunOptions({ runs }, otherRunId) {
  const options = runs
    .filter(({ id }) => id !== RUN_ID)
    .map(({ id, name, created }) =>
      h("option", { value: id, selected: id === otherRunId }, `${name} (${formatDateTime(created)})`),
    );
  const prompt = !runs.some(({ id }) => id === otherRunId) && h("option", { value: "" }, "Choose a run…");
  updateChildren(
    toolbar,
    h(
      "label",
      { class: "row" },
      "Compare with",
      h("select", { onchange: ({ target }) => navigate({ with: target.value || null }) }, prompt, options),
    ),
  );
}

/** @param {string} title @param {Api.Report} run */
const createVerdictCard = (title, run) =>
  createCard(
    title,
    h(
      "div",
      { class: "row" },
      createBadge(getRunState(run)),
      h("a", { class: "truncate", href: ROOT + run.url }, run.name),
    ),
    h("p", { class: "muted" }, run.reason),
  );

/**
 * @param {string} title
 * @param {Api.Report} run
 * @param {"a" | "b"} side
 * @returns {import("../../lib/widgets.js").Column<Api.AlignedRow>[]}
 */
function createRunColumns(title, { steps, url }, side) {
  /**
   * @param {(step: Api.StepSummary) => import("../../lib/dom.js").Child} cell
   * @returns {(row: Api.AlignedRow) => import("../../lib/dom.js").Child}
   */
  const mapStep = (cell) => (row) => {
    const index = row[side];
    return index !== null && cell(steps[index]);
  };
  /** @param {Api.StepSummary} step */
  const createPassLink = ({ index, pass: name, check, changed }) =>
    h(
      "a",
      { class: "row", href: `${ROOT}${url}/steps/${index}` },
      createCheckIcon(check),
      name,
      index > 0 && !changed && h("span", { class: "muted" }, "no-op"),
    );
  return [
    { title, cell: mapStep(createPassLink) },
    { title: "Instructions", className: "number", cell: mapStep(({ instructions }) => formatCount(instructions)) },
    { title: "Error", className: "number", cell: mapStep((step) => formatRelativeError(step.error)) },
  ];
}

/** @param {Api.OutputComparison} comparison */
function createOutputsCard({ result, reason, max_error, first_difference: difference }) {
  const titles = {
    identical: "The outputs are identical",
    rounding: "The outputs differ by rounding",
    different: "The outputs differ",
    incomparable: "Outputs",
  };
  return createCard(
    titles[result],
    h("p", {}, formatSentence(reason)),
    createDefinitionList([
      ["Largest difference", max_error ? formatRelativeError(max_error) : null],
      [
        "In this run",
        difference?.name && [
          createInstructionLink(difference.step, difference.name),
          " ",
          createSourceLabel(difference.source),
        ],
      ],
      [
        "In the other run",
        difference?.counterpart && [
          h("code", {}, difference.counterpart),
          " ",
          createSourceLabel(difference.counterpart_source),
        ],
      ],
    ]),
  );
}

/** @param {Api.Setting[]} settings */
function createSettingsCard(settings) {
  /** @type {import("../../lib/widgets.js").Column<Api.Setting>[]} */
  const columns = [
    { title: "Setting", className: "mono", cell: ({ name }) => name },
    { title: "First", className: "mono", cell: ({ first }) => first ?? "unset" },
    { title: "Second", className: "mono", cell: ({ second }) => second ?? "unset" },
  ];
  return createCard(
    "Settings that differ",
    h("div", { class: "scrollable", tabindex: 0 }, createTable(columns, settings)),
  );
}

/** @param {Api.Comparison} comparison */
function renderComparison({ first, second, rows, parting: firstDifference, reason, settings, outputs }) {
  /** Return the query for the text diff of the two modules after `row`. @param {Api.AlignedRow} row */
  function getDiffQuery(row) {
    const [a, b] = /** @type {const} */ (["a", "b"]).map(
      (side) => rows.slice(0, rows.indexOf(row) + 1).findLast((candidate) => candidate[side] !== null)?.[side],
    );
    return { ...RESET_VIEW_QUERY, view: "text", step: b, against: `${first.id}:${a}` };
  }
  const resultColumn = {
    title: "Modules",
    cell: (/** @type {Api.AlignedRow} */ row) =>
      row.is_alike ? h("span", { class: "muted" }, "equal") : createLink(getDiffQuery(row), {}, "differ"),
  };
  const visibleRows = rows.filter(
    ({ a, b }, rowIndex) =>
      !rowIndex || route.has("idle") || first.steps[a ?? -1]?.changed || second.steps[b ?? -1]?.changed,
  );
  const columns = [...createRunColumns("First", first, "a"), ...createRunColumns("Second", second, "b"), resultColumn];
  const progressPrefix = (isActive(first) || isActive(second)) && "So far: ";
  updateChildren(
    panel,
    h(
      "div",
      { class: "card" },
      h(
        "div",
        { class: "row wrap" },
        h("h2", { class: "grow" }, progressPrefix, reason),
        firstDifference !== null &&
          createLink(
            getDiffQuery(rows[firstDifference]),
            { class: "button" },
            "Show the difference",
            createIcon("right"),
          ),
      ),
    ),
    outputs && createOutputsCard(outputs),
    settings.length > 0 && createSettingsCard(settings),
    h(
      "div",
      { class: "card-grid" },
      createVerdictCard("First: the other run", first),
      createVerdictCard("Second: this run", second),
    ),
    h(
      "div",
      { class: "card" },
      h(
        "div",
        { class: "scrollable", tabindex: 0 },
        createTable(columns, visibleRows, (row) => firstDifference !== null && row === rows[firstDifference]),
      ),
    ),
  );
}

/** @type {import("../context.js").View} */
export const compareView = {
  title: "Compare",
  isFullWidth: true,
  elements: [toolbar, panel],
  getJsonUrl: ({ report }) =>
    getOtherRunId(report) ? buildRunApiUrl("/comparison", { other: getOtherRunId(report) }) : buildApiUrl("/runs"),
  update(context) {
    const otherRunId = getOtherRunId(context.report);
    const emptyState = createEmptyState(
      "Choose another run, such as the same program under another compiler version or other flags.",
    );
    return Promise.all([
      loadRunOptions(sendRequest(buildApiUrl("/runs", { limit: MAX_RUN_OPTIONS })), (page) =>
        renderRunOptions(page, otherRunId),
      ),
      otherRunId
        ? load(sendRequest(this.getJsonUrl(context)), renderComparison)
        : load(Promise.resolve(), () => updateChildren(panel, emptyState)),
    ]);
  },
};
