// The state that all components of the run page share.

import { fetchCached } from "../lib/api.js";
import { stepOverviews } from "./prefetch.js";
import { buildStepApiUrl, route } from "./router.js";

/**
 * @typedef {object} Context
 * @property {Api.Report} report
 * @property {Api.StepSummary} step
 * @property {string | null} selected The selected instruction's name in this step, or null if it is absent.
 *
 * @typedef {[keys: string[], label: string, handler: (key: string) => unknown]} Shortcut
 *
 * @typedef {object} View
 * @property {string} title
 * @property {HTMLElement[]} elements
 * @property {(context: Context) => unknown} update
 * @property {(context: Context) => string} getJsonUrl Returns the API URL of the view's data.
 * @property {() => void} [requestReveal] Makes the next update scroll to the selection, even if that is unchanged.
 * @property {Shortcut[]} [shortcuts]
 * @property {boolean} [isFullWidth] Whether the view hides the sidebar.
 * @property {(name: string) => import("./router.js").Query | null} [getPinQuery] Null if `name` is not drawn.
 */

/**
 * Return instruction `name` of `step`. The cache key includes the step count, because the history grows with it.
 * @param {Api.Report} report
 * @param {number} step
 * @param {string} name
 * @returns {Promise<Api.Instruction>}
 */
export const fetchInstruction = (report, step, name) =>
  fetchCached(buildStepApiUrl(step, "instruction", { name }), report.steps.length);

/** @param {number} step @returns {Promise<Api.Changes>} */
export const fetchChanges = async (step) =>
  stepOverviews.get(step)?.changes ?? fetchCached(buildStepApiUrl(step, "changes"));

/**
 * Return the selected instruction's name in `step`, or null. The step that removes an instruction still has it.
 * @param {Api.Report} report
 * @param {number} step
 */
export async function resolveSelection(report, step) {
  const [name, since] = [route.get("sel"), route.getNumber("since") ?? step];
  if (name === null || since === step) return name;
  const { trail } = await fetchInstruction(report, since, name).catch(() => ({ trail: [] }));
  // MLIR text has no instruction for one element of a multi-result operation, so a name in `trail` can be absent.
  return trail[step]
    ? fetchInstruction(report, step, trail[step]).then(
        ({ name }) => name,
        () => null,
      )
    : null;
}

/**
 * Return the instruction that a view centers on, or null if the URL selects a change group.
 * @param {Context} context
 */
export const getFocus = ({ selected }) =>
  route.has("focus") || route.has("group") ? route.get("focus") || null : selected;

/** Return the index of the step that determined the verdict, or null. @param {Api.Report} report */
export function getVerdictStep({
  first_divergence,
  first_backend_fault,
  first_instability,
  first_drift,
  verdict,
  steps,
}) {
  if (first_divergence) return first_divergence.step;
  if (first_backend_fault) return first_backend_fault.step;
  if (verdict === "unstable") return first_instability?.step ?? null;
  if (verdict === "agrees") return first_drift?.step ?? null;
  if (verdict === "failed") return steps.find((step) => step.failed)?.index ?? null;
  return verdict === "unchecked" ? (steps.find((step) => step.check === "unchecked")?.index ?? null) : null;
}

/**
 * Return whether the step changed nothing, did not fail and did not determine the verdict.
 * @param {Api.Report} report
 * @param {Api.StepSummary} step
 */
export const isNoOpStep = (report, { index, changed, failed }) =>
  index > 0 && !changed && !failed && index !== getVerdictStep(report);

/** Return why the step has no outputs to show. @param {Context} context */
export function describeMissingOutputs({ report }) {
  const explanation = "The module is too large to execute whole, so its passes were checked region by region.";
  return isSampledOnly(report)
    ? `${explanation} A step that diverges lists its sampled elements in Values.`
    : "This snapshot produced no outputs.";
}

/** Return whether the run sampled elements, and measured no step on whole arrays. @param {Api.Report} report */
export const isSampledOnly = ({ steps }) =>
  steps.some(({ method }) => method === "sampled") && steps.every(({ error }) => error === null);

/** Return how a step was compared with the one before, as a clause. @param {NonNullable<Api.StepSummary["method"]>} method */
export const describeMethod = (method) =>
  ({
    structural: "equal for all inputs, by structure",
    full: "evaluated on every element",
    sampled: "evaluated on sampled elements",
  })[method];
