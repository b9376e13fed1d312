// Requests data before the user asks for it, since the server takes up to seconds to parse and diff a large step.

import { isActive, sendRequest } from "../lib/api.js";
import { buildStepApiUrl } from "./router.js";

const PRELOAD_DELAY_MILLISECONDS = 50;
/** The changes and the default graph of each prefetched step, by its index. @type {Map<number, Api.StepOverview>} */
export const stepOverviews = new Map();
let hasStarted = false;
/** @type {number | null} */
let preloadedStep = null;

/** Fetch the overview of each changed step of a finished run, from step `first` on. @param {Api.Report} report @param {number} first */
async function prefetchOverviews({ steps }, first) {
  for (const { index, changed } of [...steps.slice(first + 1), ...steps.slice(0, first)]) {
    const overview = (changed || !index) && (await sendRequest(buildStepApiUrl(index, "overview")));
    if (overview) stepOverviews.set(index, overview);
  }
}

/** Make the server parse and index `step`. A failure is reported when a view needs the step. @param {number} step */
export const preloadStep = (step) => sendRequest(buildStepApiUrl(step, "preload")).catch(() => {});

/** Prepare the shown step, then the one that `j` goes to, and once the overviews. @param {import("./context.js").Context} context */
export function prefetchSteps({ report, step }) {
  if (!hasStarted && !isActive(report)) {
    hasStarted = true;
    prefetchOverviews(report, step.index).catch(() => (hasStarted = false));
  }
  if (preloadedStep === step.index) return;
  preloadedStep = step.index;
  const next = report.steps.find(({ index, changed }) => index > step.index && changed);
  setTimeout(async () => {
    for (const target of [step, next]) if (target && preloadedStep === step.index) await preloadStep(target.index);
  }, PRELOAD_DELAY_MILLISECONDS);
}
