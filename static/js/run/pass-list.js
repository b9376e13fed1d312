// The list of passes, nested in their pipelines.

import { findClosest, getById, getInputById, h, joinClassNames, updateChildren } from "../lib/dom.js";
import { formatCount, formatDuration, formatPlural, formatSigned } from "../lib/format.js";
import { createIcon } from "../lib/widgets.js";
import { getVerdictStep, isNoOpStep } from "./context.js";
import { preloadStep } from "./prefetch.js";
import { buildPageUrl, getStepQuery, route, toggleParameter } from "./router.js";

const HOVER_MILLISECONDS = 120;
const list = getById("passes");
/** @type {number | null} */
let lastScrolledStep = null;
/** What the list was built from. Replacing a hundred rows takes longer than the rest of a click. */
let built = { report: {}, stepIndices: "" };

/** @param {Api.Report} report @param {Api.StepSummary} step */
function createPassRow(report, step) {
  const { index, pass, check, seconds, instructions } = step;
  const instructionDelta = index ? instructions - report.steps[index - 1].instructions : 0;
  const [isNoOp, state] = [isNoOpStep(report, step), step.failed ? "failed" : check];
  const isInherited = check !== "agrees" && check === report.steps[index - 1]?.check;
  const attributes = {
    class: joinClassNames(
      "pass row",
      state,
      isNoOp && "no-op",
      index === getVerdictStep(report) && "culprit",
      isInherited && "inherited",
    ),
    title: `Step ${index}: ${pass}\n${formatPlural(instructions, "instruction")}; ${isNoOp ? "no change" : state}`,
    "data-step": index,
    href: buildPageUrl(getStepQuery(index)),
  };
  return h(
    "a",
    attributes,
    createIcon(isNoOp ? "minus" : state),
    h("span", { class: "truncate grow" }, pass),
    h("span", { class: "visually-hidden" }, isNoOp ? "no change" : state),
    h("small", {}, index ? (instructionDelta ? formatSigned(instructionDelta) : "") : formatCount(instructions)),
    seconds !== null && h("small", { class: "time" }, formatDuration(Number(seconds.toPrecision(2)))),
  );
}

/** @param {Api.Report} report @param {Api.StepSummary[]} steps */
function createPassTree(report, steps) {
  const lists = [h("ol")];
  /** @type {string[]} */
  let previousPath = [];
  for (const step of steps) {
    const path = step.pipeline?.split("/") ?? [];
    const mismatchDepth = previousPath.findIndex((name, depth) => name !== path[depth]);
    if (mismatchDepth >= 0) lists.length = mismatchDepth + 1;
    for (const name of path.slice(lists.length - 1)) {
      const inner = h("ol");
      lists.at(-1)?.append(h("li", {}, h("span", { class: "pipeline truncate", title: name }, name), inner));
      lists.push(inner);
    }
    previousPath = path;
    lists.at(-1)?.append(h("li", {}, createPassRow(report, step)));
  }
  return [...lists[0].children];
}

/** Point each row's link at its step with the current selection and view, and mark the current step. */
function updateRows() {
  const currentStep = route.step;
  for (const row of list.querySelectorAll("a")) {
    const step = Number(row.dataset.step);
    const href = buildPageUrl(getStepQuery(step));
    if (row.getAttribute("href") !== href) row.setAttribute("href", href);
    row.ariaCurrent = step === currentStep ? "step" : null;
  }
}

/** @param {Api.Report} report */
export function showPasses(report) {
  const noOpSteps = new Set(report.steps.filter((step) => isNoOpStep(report, step)));
  const showsNoOps = route.has("idle");
  getInputById("show-no-op").checked = showsNoOps;
  getById("no-op-count").textContent = `Show ${formatCount(noOpSteps.size)} no-op`;
  const currentStep = route.step;
  const steps = report.steps.filter((step) => showsNoOps || !noOpSteps.has(step) || step.index === currentStep);
  const stepIndices = steps.map(({ index }) => index).join();
  const isStale = built.report !== report || built.stepIndices !== stepIndices;
  if (isStale) updateChildren(list, createPassTree(report, steps));
  built = { report, stepIndices };
  updateRows();
  const targetStep = route.step ?? getVerdictStep(report);
  const current = list.querySelector("[aria-current]") ?? list.querySelector(".culprit");
  if (!current || targetStep === lastScrolledStep) return;
  // scrollIntoView would also move the sequential focus starting point.
  const top = current.getBoundingClientRect().top - list.getBoundingClientRect().top;
  if (top < 0 || top > list.clientHeight - current.clientHeight) list.scrollTop += top - list.clientHeight / 2;
  lastScrolledStep = targetStep;
}

// Parsing a large snapshot is slow, so it starts while the pointer hovers over its pass.
let hoverTimer = 0;
list.onpointerout = () => clearTimeout(hoverTimer);
list.onpointerover = (event) => {
  const step = findClosest(event, ".pass")?.dataset.step;
  if (step) hoverTimer = setTimeout(() => preloadStep(Number(step)), HOVER_MILLISECONDS);
};
getInputById("show-no-op").onchange = () => toggleParameter("idle");
