// Charts of the run's per-step metrics.

import { fetchCached } from "../../lib/api.js";
import { createChart, escapeLabel } from "../../lib/charts.js";
import { h, updateChildren } from "../../lib/dom.js";
import { formatBytes, formatCount, formatDuration, formatRelativeError } from "../../lib/format.js";
import { createCard, createLoader } from "../../lib/widgets.js";
import { isNoOpStep } from "../context.js";
import { buildRunApiUrl, buildStepApiUrl, createLink, getStepQuery, navigate, route } from "../router.js";

/** @typedef {[size: number, symbol: string]} Unit */
/**
 * @typedef {object} Metric
 * @property {string} title
 * @property {(step: Api.StepSummary) => number | null} getValue
 * @property {(value: number) => string} formatValue
 * @property {Unit[]} [units] The axis has the largest one that the largest value reaches.
 * @property {object} [y]
 * @property {string} emptyMessage
 */

const MAX_LABELED_STEPS = 32;
/** CPU execution times by step index, measured on demand for a run without a GPU. @type {Map<number, number | null>} */
const cpuSeconds = new Map();
/** @type {Unit[]} */
const TIME_UNITS = [
  [1e-6, "µs"],
  [1e-3, "ms"],
  [1, "s"],
];
/** @type {Unit[]} */
const SIZE_UNITS = [
  [1, "B"],
  [2 ** 10, "KiB"],
  [2 ** 20, "MiB"],
  [2 ** 30, "GiB"],
];
/** @type {Metric[]} */
const METRICS = [
  {
    title: "Time in each pass",
    getValue: (step) => step.seconds,
    formatValue: formatDuration,
    units: TIME_UNITS,
    emptyMessage: "The source gives no times for its passes.",
  },
  { title: "Instructions", getValue: (step) => step.instructions, formatValue: formatCount, emptyMessage: "" },
  {
    title: "Peak memory",
    getValue: (step) => step.peak_bytes,
    formatValue: formatBytes,
    units: SIZE_UNITS,
    emptyMessage: "No size is known.",
  },
  {
    title: "Run time",
    getValue: (step) => step.run_seconds ?? cpuSeconds.get(step.index) ?? null,
    formatValue: formatDuration,
    units: TIME_UNITS,
    emptyMessage: "No step has been timed.",
  },
  {
    title: "Error against float64",
    getValue: (step) => step.error || null,
    formatValue: formatRelativeError,
    y: { type: "log", exponentformat: "e", dtick: 1 },
    emptyMessage: "No step that was checked differs from the float64 result.",
  },
];
/** @type {Record<string, string>} */
const CHECK_COLORS = { drifts: "amber", diverges: "red", unchecked: "violet" };

const panels = METRICS.map((metric) => {
  const plot = createChart(metric.title, ({ customdata }) => navigate({ ...getStepQuery(customdata), view: "graph" }));
  const caption = h("p", { class: "muted" });
  return { metric, plot, caption, element: createCard(metric.title, caption, plot.element) };
});
panels[0].plot.element.style.height = "260px";
const container = h(
  "div",
  { class: "content-panel stack", tabindex: 0, role: "region", "aria-label": "Charts" },
  panels[0].element,
  h(
    "div",
    { class: "card-grid", style: "grid-template-columns: repeat(auto-fit, minmax(min(100%, 440px), 1fr))" },
    panels.slice(1).map(({ element }) => element),
  ),
);
const load = createLoader(container, (errorElement) => container.prepend(errorElement));

/**
 * Return the step whose value differs most from that of the one before it in `steps`; by ratio on a logarithmic axis.
 * @param {Metric} metric
 * @param {Api.StepSummary[]} steps
 */
function findLargestChange({ getValue, y }, steps) {
  const values = steps.map((step) => getValue(step) ?? 0);
  const changes = steps.slice(1).map((step, index) => {
    const [before, after] = [values[index], values[index + 1]];
    return { step, before, after, size: Math.abs(y ? Math.log(after / before) : after - before) };
  });
  return changes.filter(({ size }) => size).sort((a, b) => b.size - a.size)[0] ?? null;
}

/**
 * @param {Metric} metric
 * @param {Api.StepSummary[]} steps
 * @param {boolean} isBarChart
 * @param {import("../../lib/charts.js").ColorResolver} getColor
 */
function buildFigure(metric, steps, isBarChart, getColor) {
  const { getValue, formatValue, units = [], y } = metric;
  const values = steps.map((step) => getValue(step) ?? 0);
  const [unitSize, unitSymbol] = units.findLast(([size]) => Math.max(...values) >= size) ?? units[0] ?? [1, ""];
  const markedStep = findLargestChange(metric, steps)?.step;
  const colors = steps.map((step) => getColor(CHECK_COLORS[step.check] ?? "accent"));
  const positions = steps.map((step, position) => (isBarChart ? position : step.index));
  const series = {
    x: positions,
    y: values.map((value) => value / unitSize),
    customdata: steps.map(({ index }) => index),
    hovertext: steps.map(
      (step) => `Step ${step.index}, ${escapeLabel(step.pass)}: ${formatValue(getValue(step) ?? 0)}`,
    ),
    hoverinfo: "text",
  };
  const traceStyle = isBarChart
    ? { type: "bar", marker: { color: steps.map((step) => getColor(step.changed ? "accent" : "border-strong")) } }
    : {
        mode: "lines+markers",
        line: { shape: "hv", color: getColor("accent"), width: 1.5 },
        marker: {
          color: colors,
          size: steps.map((step) => (step === markedStep ? 13 : 5)),
          symbol: steps.map((step) => (step === markedStep ? "diamond" : "circle")),
        },
      };
  const labelAxis = { tickangle: -35, tickvals: positions, ticktext: steps.map(({ pass }) => escapeLabel(pass)) };
  const currentPosition = positions[steps.findIndex(({ index }) => index === route.step)];
  const line = { color: getColor("muted"), width: 1, dash: "dot" };
  return {
    data: [{ ...series, ...traceStyle }],
    x: { showgrid: false, zeroline: false, ...(isBarChart ? labelAxis : { title: { text: "Step", standoff: 4 } }) },
    y: { rangemode: "tozero", ticksuffix: ` ${unitSymbol}`, ...y },
    layout: {
      hovermode: "x",
      shapes:
        currentPosition === undefined
          ? []
          : [{ type: "line", x0: currentPosition, x1: currentPosition, yref: "paper", y0: 0, y1: 1, line }],
    },
  };
}

/** Return the MAX_LABELED_STEPS slowest of `steps`, in step order. @param {Api.StepSummary[]} steps */
const selectSlowestSteps = (steps) =>
  steps
    .toSorted((a, b) => (b.seconds ?? 0) - (a.seconds ?? 0))
    .slice(0, MAX_LABELED_STEPS)
    .sort((a, b) => a.index - b.index);

/** @param {Api.Report} report @param {number} index */
function getCaption({ steps, device }, index) {
  const total = formatDuration(steps.reduce((sum, { seconds }) => sum + (seconds ?? 0), 0));
  const truncationNotice = steps.length > MAX_LABELED_STEPS + 1 ? ` These are the ${MAX_LABELED_STEPS} slowest.` : "";
  return [
    `${total} in total.${truncationNotice}${steps.length > 2 ? " Gray passes changed nothing. Click a bar to open its step." : ""}`,
    "Includes the instructions inside fusions and loops.",
    "Until buffers are assigned, an estimate from the values that are live at the same time.",
    device !== "cpu"
      ? "The whole module, on the GPU."
      : "The whole module in Passlens's evaluator on the CPU; not a GPU time.",
    "The outputs' largest relative distance from the input's float64 results.",
  ][index];
}

/** Return the only value of `steps`, or their largest change. @param {Metric} metric @param {Api.StepSummary[]} steps */
function describeSeries(metric, steps) {
  const [change, { formatValue, getValue }] = [findLargestChange(metric, steps), metric];
  if (!change) return steps.length > 0 && ` It is ${formatValue(getValue(steps[0]) ?? 0)}.`;
  const link = createLink({ ...getStepQuery(change.step.index), view: "graph" }, {}, change.step.pass);
  return [" Largest change: ", link, `, from ${formatValue(change.before)} to ${formatValue(change.after)}.`];
}

/** @param {Api.Report} report */
function drawCharts(report) {
  const drawPromises = panels.map(({ metric, plot, caption }, index) => {
    const measuredSteps = report.steps.filter((step) => metric.getValue(step) !== null);
    const steps = index
      ? measuredSteps.filter((step) => !isNoOpStep(report, step) || step === measuredSteps.at(-1))
      : selectSlowestSteps(measuredSteps);
    plot.element.hidden = steps.length < 2;
    updateChildren(
      caption,
      steps.length ? getCaption(report, index) : metric.emptyMessage,
      index > 0 && describeSeries(metric, steps),
    );
    return steps.length > 1 && plot.draw((getColor) => buildFigure(metric, steps, !index, getColor));
  });
  return Promise.all(drawPromises);
}

/** @type {Api.Report} */
let currentReport;
let isMeasuring = false;

/** Time the steps sequentially, while the view is attached. */
async function measureOnCpu() {
  if (isMeasuring || currentReport.device !== "cpu") return;
  isMeasuring = true;
  /** @param {Api.StepSummary} step */
  const needsMeasurement = (step) =>
    !isNoOpStep(currentReport, step) && step.check !== "unchecked" && !cpuSeconds.has(step.index);
  for (
    let step;
    container.isConnected && currentReport.verdict && (step = currentReport.steps.find(needsMeasurement));
    await drawCharts(currentReport)
  ) {
    cpuSeconds.set(
      step.index,
      await fetchCached(buildStepApiUrl(step.index, "kernels"), currentReport.status).then(
        ({ seconds }) => seconds,
        () => null,
      ),
    );
  }
  isMeasuring = false;
}

/** @type {import("../context.js").View} */
export const timingsView = {
  title: "Timings",
  isFullWidth: true,
  elements: [container],
  getJsonUrl: () => buildRunApiUrl(),
  update: ({ report }) => load(drawCharts((currentReport = report)), () => void measureOnCpu()),
};
