// Each instruction's error against float64: plotted along the path to an output, and as colors on the graph.

import { fetchCached } from "../../lib/api.js";
import { createChart, escapeLabel } from "../../lib/charts.js";
import { findClosest, h, svg, updateChildren } from "../../lib/dom.js";
import { formatRelativeError } from "../../lib/format.js";
import { createEmptyState, createLoader } from "../../lib/widgets.js";
import { describeMissingOutputs } from "../context.js";
import { Camera } from "../graph/camera.js";
import { drawGraph, highlightSelection } from "../graph/renderer.js";
import { buildStepApiUrl, createLink, getInstructionQuery, navigate, route } from "../router.js";

/** @typedef {import("../context.js").Context} Context */

const MAX_OUTPUT_OPTIONS = 500;
const MAX_LABELED_POINTS = 24;
/** The error classes, each with its lower bound. */
const LEVELS = [
  { name: "severe", minError: 0.1, color: "red", label: "10% or more" },
  { name: "moderate", minError: 1e-3, color: "amber", label: "0.1% or more" },
  { name: "slight", minError: Number.MIN_VALUE, color: "accent", label: "under 0.1%" },
  { name: "exact", minError: 0, color: "muted", label: "exact" },
];
const camera = new Camera();
const toolbar = h("div", { class: "toolbar row" });
const canvas = h("div", { class: "graph-canvas precision" });
const chart = createChart("Error along the path to the output", ({ customdata }) =>
  navigate(getInstructionQuery(customdata)),
);
chart.element.classList.add("error-path");
const legend = h(
  "div",
  { class: "legend row precision" },
  "Error against float64",
  LEVELS.map(({ name, label }) => h("span", { class: `status-label ${name}` }, label)),
);
const load = createLoader(canvas, (errorElement) => showMessage(errorElement));

/** @param {HTMLElement} message */
function showMessage(message) {
  chart.element.hidden = true;
  updateChildren(toolbar);
  updateChildren(canvas, message);
}

/** @param {number | null} error Null if the value is not finite where float64 is. */
const getLevel = (error) => LEVELS.find(({ minError }) => (error ?? Infinity) >= minError) ?? LEVELS[0];

/** @param {number | null} error */
const formatError = (error) => (error === null ? "not finite" : formatRelativeError(error));

/** Return the output that the URL selects, by default the least accurate. @param {Api.OutputSummary[]} outputs */
function chooseOutput(outputs) {
  /** @param {Api.OutputSummary} output */
  const getError = ({ not_finite, error }) => (not_finite ? Number.MAX_VALUE : (error ?? 0));
  return outputs[route.getNumber("output") ?? -1] ?? outputs.toSorted((a, b) => getError(b) - getError(a))[0];
}

/** @param {Api.Precision} precision @param {import("../../lib/charts.js").ColorResolver} getColor */
function buildFigure({ errors, path, largest_increase }, getColor) {
  const nonzeroErrors = path.flatMap((name) => errors[name] || []);
  // A logarithmic axis has no zero and no infinity, so those are drawn a decade outside the other errors.
  const [floor, ceiling] = [Math.min(1, ...nonzeroErrors) / 10, Math.max(1, ...nonzeroErrors) * 10];
  const [x, y] = [[...path.keys()], path.map((name) => (errors[name] ?? ceiling) || floor)];
  const colors = Object.fromEntries(LEVELS.map(({ color }) => [color, getColor(color)]));
  const series = {
    x,
    y,
    customdata: path,
    hovertext: path.map((name) => `${escapeLabel(name)}: ${formatError(errors[name])}`),
    hoverinfo: "text",
    mode: "lines+markers",
    line: { color: getColor("border-strong"), width: 1.5 },
    marker: {
      color: path.map((name) => colors[getLevel(errors[name]).color]),
      size: path.map((name) => (name === largest_increase ? 13 : 7)),
      symbol: path.map((name) => (errors[name] ? "circle" : errors[name] === 0 ? "circle-open" : "x")),
    },
  };
  const labels = path.length <= MAX_LABELED_POINTS && { tickvals: x, ticktext: path.map(escapeLabel), tickangle: -25 };
  return {
    data: [series],
    x: { showgrid: false, zeroline: false, ...labels },
    y: { type: "log", exponentformat: "e", dtick: Math.ceil(Math.log10(Math.max(...y) / floor) / 5) || 1 },
    layout: { hovermode: "x" },
  };
}

/** @param {Api.OutputSummary[]} outputs @param {Api.OutputSummary} output @param {Api.Precision} precision */
function renderToolbar(outputs, output, { errors, largest_increase: name }) {
  const options = outputs
    .filter(({ index }) => index < MAX_OUTPUT_OPTIONS || index === output.index)
    .map(({ index, name }) => h("option", { value: index, selected: index === output.index }, `${index}: ${name}`));
  /** @param {any} event */
  const onchange = ({ target }) => navigate({ ...getInstructionQuery(null), output: target.value });
  updateChildren(
    toolbar,
    h("label", { class: "row compact" }, "Output", h("select", { onchange }, options)),
    h(
      "span",
      { class: "toolbar-start" },
      name
        ? [
            "The error grows most at ",
            createLink(getInstructionQuery(name), { class: "mono" }, name),
            `, where it is ${formatError(errors[name])}.`,
          ]
        : "No instruction on the path to this output adds error.",
    ),
  );
}

/** @param {Api.Graph} graph @param {Api.Precision} precision @param {string | null} selected */
function renderGraph(graph, { errors }, selected) {
  /** @param {Api.Box} box @returns {Api.Box} */
  const clearStatus = (box) => ({ ...box, status: "same", foldable: false, more: 0 });
  const nodes = graph.nodes
    .map(clearStatus)
    .map((box) => (box.name in errors ? { ...box, detail: formatError(errors[box.name]) } : box));
  const drawing = drawGraph({ ...graph, nodes, frames: graph.frames.map(clearStatus) }, null);
  for (const node of drawing.querySelectorAll(".node")) {
    const error = errors[node.getAttribute("data-name") ?? ""];
    if (error !== undefined) node.classList.replace("same", getLevel(error).name);
  }
  const pane = svg("svg", { role: "group", "aria-label": "Graph, colored by error" }, drawing);
  canvas.replaceChildren(h("div", { class: "pane after" }, pane));
  highlightSelection(canvas, selected);
  camera.attachGraph(graph, [pane]);
  camera.focusAreas(graph.nodes.filter(({ name }) => name === graph.centre[0]));
}

/** @param {Context} context */
async function fetchPrecision({ step, selected }) {
  /** @type {Api.OutputSummary[]} */
  const outputs = await fetchCached(buildStepApiUrl(step.index, "outputs"));
  const output = chooseOutput(outputs);
  if (!output) return null;
  const name = output.name.split("#")[0];
  const url = buildStepApiUrl(step.index, "precision", { name });
  /** @type {Api.Precision} */
  const precision = await fetchCached(url);
  const focus = selected ?? precision.largest_increase ?? name;
  /** @type {Api.Graph} */
  const graph = await fetchCached(buildStepApiUrl(step.index, "graph", { focus }));
  return { outputs, output, precision, graph, url };
}

/** @param {Event} event */
function selectNode(event) {
  const name = findClosest(event, "[data-action=select]")?.dataset.name;
  if (name) navigate(getInstructionQuery(name));
}
canvas.onclick = selectNode;
canvas.onkeydown = (event) => void (event.key === "Enter" && selectNode(event));
new ResizeObserver(() => camera.updateViewBox()).observe(canvas);

/** @type {import("../context.js").View} */
export const precisionView = {
  title: "Precision",
  elements: [toolbar, chart.element, canvas, legend],
  getJsonUrl: ({ step }) => buildStepApiUrl(step.index, "outputs"),
  update: (context) =>
    load(fetchPrecision(context), (fetched) => {
      if (!fetched) return showMessage(createEmptyState(describeMissingOutputs(context)));
      const { outputs, output, precision, graph, url } = fetched;
      // The data's URL depends on the chosen output, which `getJsonUrl` cannot wait for.
      if (canvas.isConnected) document.getElementById("json-link")?.setAttribute("href", url);
      chart.element.hidden = precision.path.length < 2;
      renderToolbar(outputs, output, precision);
      renderGraph(graph, precision, context.selected);
      return chart.draw((getColor) => buildFigure(precision, getColor));
    }),
};
