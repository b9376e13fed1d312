// The sidebar section that lists the current pass's change groups and declined rules.

import { getById, h, updateChildren } from "../lib/dom.js";
import { formatCount, formatDuration, formatPlural, formatRelativeError, formatSentence } from "../lib/format.js";
import { createBadge, createLoader, STATUS_SYMBOLS } from "../lib/widgets.js";
import { describeMethod, fetchChanges } from "./context.js";
import { createLink, getInstructionQuery, RESET_VIEW_QUERY, route } from "./router.js";

/** @typedef {import("./context.js").Context} Context */

const MAX_GROUPS = 150;
const panel = getById("changes");
const load = createLoader(panel);

/** @param {number} group @param {number} index */
export const getChangeQuery = (group, index) => ({ ...RESET_VIEW_QUERY, group, index: index || null });

/** @param {Context} context */
function createHeading({ report, step }) {
  const previousStep = report.steps[step.index - 1];
  const isProvoked = step.check === "diverges" && report.first_divergence?.provoked;
  const statistics = [
    formatPlural(step.instructions, "instruction"),
    formatDuration(step.seconds),
    step.error !== null && `error ${formatRelativeError(step.error)}${isProvoked ? " on ordinary inputs" : ""}`,
  ];
  const coverage = step.regions_total
    ? `${formatCount(step.regions_checked)} of ${formatPlural(step.regions_total, "changed region")} `
    : "";
  const isNewResult =
    step.check !== previousStep?.check || (step.check === "unchecked" && step.note !== previousStep.note);
  return [
    h(
      "div",
      {},
      h(
        "div",
        { class: "row" },
        h("h2", { class: "grow" }, step.pass),
        createBadge(step.failed ? "failed" : step.check),
      ),
      h("p", { class: "muted small" }, statistics.filter(Boolean).join(" · ")),
      step.changed &&
        step.method &&
        h("p", { class: "muted small" }, formatSentence(coverage + describeMethod(step.method))),
    ),
    isNewResult &&
      step.note &&
      h("p", { class: `note ${step.failed ? "failed" : step.check}` }, formatSentence(step.note)),
  ];
}

/** @param {string} title @param {HTMLElement[]} entries @param {number} total */
function createSection(title, entries, total) {
  const omittedNotice =
    total > entries.length && h("p", { class: "muted" }, `and ${formatCount(total - entries.length)} more`);
  return total > 0 && h("div", {}, h("h3", { class: "label" }, title), entries, omittedNotice);
}

/** @param {Api.Changes} changes @param {Context} context */
function createChangeList({ counts, groups, near_misses }, { report, step, selected }) {
  const isImported = report.kind !== "module";
  const selectedGroup = route.getNumber("group");
  const totals = Object.keys(STATUS_SYMBOLS)
    .filter((status) => counts[status])
    .map((status) =>
      h(
        "span",
        { class: `status-label ${status}` },
        `${STATUS_SYMBOLS[status]} ${formatCount(counts[status])} ${status}`,
      ),
    );
  const changeEntries = groups
    .slice(0, MAX_GROUPS)
    .map(({ title, rules, instructions }, group) =>
      createLink(
        getChangeQuery(group, 0),
        { class: "change-entry", "aria-current": group === selectedGroup },
        h("b", {}, `${formatCount(instructions.length)} ×`),
        h("span", {}, title),
        !isImported && h("small", {}, rules.join(", ")),
      ),
    );
  const declineEntries = near_misses.slice(0, MAX_GROUPS).map(({ rule, reason, instructions }) => {
    // Each click selects the next instruction that was declined for this reason.
    const selectedIndex = instructions.indexOf(selected ?? "");
    return createLink(
      getInstructionQuery(instructions[(selectedIndex + 1) % instructions.length]),
      { class: "change-entry", "aria-current": selectedIndex >= 0 },
      h("b", {}, `${formatCount(instructions.length)} ×`),
      h("span", {}, formatSentence(reason)),
      h("small", {}, rule),
    );
  });
  const noChangeMessage = step.changed ? "Only names, order or metadata changed." : "This pass changed nothing.";
  return [
    totals.length > 0 && h("div", { class: "row compact wrap" }, totals),
    !groups.length &&
      h(
        "p",
        { class: "muted" },
        step.index ? noChangeMessage : "The input module. Press j for the first pass that changed it.",
      ),
    createSection(isImported ? "Inferred changes" : "Changes", changeEntries, groups.length),
    createSection("Declined", declineEntries, near_misses.length),
  ];
}

/** @param {Context} context */
export function showChanges(context) {
  const changes = fetchChanges(context.step.index).catch(() => null);
  return load(changes, (result) =>
    updateChildren(panel, createHeading(context), result && createChangeList(result, context)),
  );
}
