// The verdict bar.

import { isActive } from "../lib/api.js";
import { getById, h, updateChildren } from "../lib/dom.js";
import { formatCount, formatPlural } from "../lib/format.js";
import { createBadge, createIcon, getRunState } from "../lib/widgets.js";
import { getVerdictStep } from "./context.js";
import { buildRunApiUrl, createLink, getInstructionQuery } from "./router.js";

/**
 * Return the query that selects the verdict's step and instruction, or null.
 * @param {Api.Report} report
 * @returns {import("./router.js").Query | null}
 */
export function getCulpritQuery(report) {
  const step = getVerdictStep(report);
  const finding = [
    report.first_divergence,
    report.first_backend_fault,
    report.first_instability,
    report.first_drift,
  ].find((candidate) => candidate?.step === step);
  return step === null ? null : { ...getInstructionQuery(finding?.name ?? null), step, view: "graph" };
}

/**
 * Return `reason` with the first occurrence of the culprit pass's name as a link.
 * @param {Api.Report} report
 * @param {string} reason
 */
function linkPassName(report, reason) {
  const [step, target] = [getVerdictStep(report), getCulpritQuery(report)];
  const pass = step === null ? "" : report.steps[step].pass;
  const offset = reason.indexOf(pass);
  if (!target || offset < 0) return reason;
  return [reason.slice(0, offset), createLink(target, {}, h("strong", {}, pass)), reason.slice(offset + pass.length)];
}

/** @param {Api.Report} report */
function describeProgress({ status, steps, planned_steps }) {
  if (status === "queued") return "Waiting for a worker.";
  if (!steps.length) return "Executing the first snapshot.";
  const total = Math.max(planned_steps, steps.length);
  return `Checked ${formatCount(steps.length)} of ${formatCount(total)} steps. These can already be viewed.`;
}

/** @param {number} instructionCount */
function createReproducerLink(instructionCount) {
  const title = `Two modules of up to ${formatPlural(instructionCount, "instruction")} that still disagree, their inputs and a bug report`;
  return h(
    "a",
    { class: "button", href: buildRunApiUrl("/reproducer.zip"), download: "reproducer.zip", title },
    "Reduce",
  );
}

/** @param {Api.Report} report */
export function showVerdict(report) {
  const state = getRunState(report);
  const target = getCulpritQuery(report);
  const hasCulprit = report.first_divergence || report.first_backend_fault || report.first_instability;
  const completedFraction = Math.min(1, report.steps.length / report.planned_steps);
  getById("verdict").className = `verdict row ${state}`;
  updateChildren(
    getById("verdict"),
    createBadge(state),
    h("p", { class: "grow" }, report.reason ? linkPassName(report, report.reason) : describeProgress(report)),
    report.reduced_to !== null && createReproducerLink(report.reduced_to),
    target &&
      createLink(target, { class: "button" }, hasCulprit ? "Show the culprit" : "Show the step", createIcon("right")),
    isActive(report) && h("div", { class: "progress", style: `width: ${100 * completedFraction}%` }),
  );
}

/** @param {HTMLElement} errorElement */
export function showPollError(errorElement) {
  getById("verdict").className = "verdict row failed";
  updateChildren(getById("verdict"), h("p", {}, errorElement.textContent));
}
