// One instruction's value before and after a pass, and their difference: statistics, heat map and elements.

import { createChart } from "../../lib/charts.js";
import { h, joinClassNames, updateChildren } from "../../lib/dom.js";
import { formatCount, formatFloat, formatSentence } from "../../lib/format.js";
import {
  createCard,
  createSegmentedControl,
  createSelectField,
  createTable,
  createToggleButton,
} from "../../lib/widgets.js";
import { createLink, navigate, route, toggleParameter } from "../router.js";

/** @typedef {import("../../lib/charts.js").ColorResolver} Palette */

/** @type {Record<string, string>} */
const VERSIONS = { before: "Before", after: "After", difference: "Difference" };
/** @type {Api.Value} */
let currentValue;
const [summary, sliceControls, elements] = [
  h("section", { class: "card stack" }),
  h("div", { class: "row wrap form-row" }),
  h("div", { class: "scrollable" }),
];
const heatMap = createChart("Heat map of the slice", ({ x, y }) =>
  navigate(getElementQuery(currentValue, Math.round(y), Math.round(x))),
);
const histogram = createChart("Histogram of the elements");
const sliceCard = createCard("Slice", sliceControls, heatMap.element, elements);
const histogramCard = createCard("Histogram", histogram.element);
histogram.element.style.height = "160px";
export const valueCards = [summary, sliceCard, histogramCard];

/** @param {Api.Value} value @param {number} row @param {number} column */
const getElementQuery = ({ at, axes }, row, column) => ({
  at: at.map((index, axis) => `${[row, column][axes.indexOf(axis)] ?? index}`),
});

/** @param {Api.Value} value */
function createStatisticsTable({ statistics, at }) {
  /** @type {[string, (statistics: Api.Statistics) => string | null][]} */
  const rows = [
    [`At [${at.join(", ")}]`, ({ element }) => element],
    ["Shape", ({ shape }) => `[${shape.join(", ")}]`],
    ["Min", ({ min }) => formatFloat(min)],
    ["Max", ({ max }) => formatFloat(max)],
    ["Mean", ({ mean }) => formatFloat(mean)],
    ["Standard deviation", ({ deviation }) => formatFloat(deviation)],
    ["Zeros", ({ zeros }) => formatCount(zeros)],
    ["Not finite", ({ not_finite }) => formatCount(not_finite)],
  ];
  const columns = Object.keys(VERSIONS)
    .filter((version) => statistics[version])
    .map((version) => ({
      title: VERSIONS[version],
      className: "number mono",
      cell: (/** @type {typeof rows[0]} */ [, formatCell]) => formatCell(statistics[version]),
    }));
  const labelColumn = {
    title: h("span", { class: "visually-hidden" }, "Statistic"),
    className: "muted",
    cell: (/** @type {typeof rows[0]} */ [name]) => name,
  };
  return (
    columns.length > 0 &&
    h(
      "div",
      { class: "scrollable" },
      createTable([labelColumn, ...columns], rows, (row) => row === rows[0], "dense"),
    )
  );
}

/** @param {Api.Value} value @param {string} name */
function createComparisonSummary({ statistics: { difference }, worst, earlier_name }, name) {
  if (!difference) return null;
  const size = difference.shape.reduce((product, length) => product * length, 1);
  const counterpart =
    earlier_name === name ? "from before this pass" : ["from ", h("code", {}, earlier_name), " before this pass"];
  return h(
    "div",
    { class: "row" },
    h(
      "p",
      { class: "grow" },
      worst
        ? `${formatCount(size - difference.zeros)} of ${formatCount(size)} elements differ `
        : "No element differs ",
      counterpart,
      ".",
    ),
    worst &&
      createLink({ at: worst.map(String), version: "difference" }, { class: "button" }, "Go to the largest difference"),
  );
}

/** @param {Api.Value} value @param {string} name @param {string} downloadUrl */
function showSummary(value, name, downloadUrl) {
  const { parts: partCount, turns: iterationCount, missing } = value;
  /** @type {[string, string][]} */
  const choices = Array.from({ length: partCount }, (_, part) => [`${part}`, `Element ${part}`]);
  const missingVersions = Object.entries(missing).filter(
    ([version]) => version !== "difference" || Object.keys(missing).length === 1,
  );
  updateChildren(
    summary,
    h(
      "div",
      { class: "row wrap" },
      h("h2", { class: "truncate grow mono strong" }, name),
      partCount > 1 &&
        createSelectField("", choices, `${value.part}`, {
          "aria-label": "Element of the tuple",
          onchange: ({ target }) => navigate({ part: target.value, at: null }),
        }),
      iterationCount > 1 &&
        h(
          "label",
          { class: "row compact muted" },
          "Iteration",
          h("input", {
            type: "number",
            min: 0,
            max: iterationCount - 1,
            value: value.turn,
            onchange: ({ target }) => navigate({ turn: Math.max(0, Math.trunc(target.value)) }),
          }),
          `of 0 to ${formatCount(iterationCount - 1)}`,
        ),
      createToggleButton(
        "Float64",
        route.has("float64"),
        () => toggleParameter("float64"),
        "Evaluate in float64, to exclude rounding effects",
      ),
      value.statistics.after && h("a", { href: downloadUrl, download: `${name}.npy` }, "Download .npy"),
    ),
    createComparisonSummary(value, name),
    missingVersions.map(([version, reason]) =>
      h("p", { class: "muted" }, `${VERSIONS[version]}: `, formatSentence(reason)),
    ),
    createStatisticsTable(value),
  );
}

/** @param {Api.Value} value @param {string} version */
function renderSliceControls({ statistics, at, axes }, version) {
  const { shape } = statistics[version];
  /** @type {[string, string][]} */
  const dimensions = shape.map((_, axis) => [`${axis}`, `dim ${axis}`]);
  /** @param {number[]} list @param {number} index @param {string} entry */
  const replaceEntry = (list, index, entry) => list.map(String).with(index, entry);
  updateChildren(
    sliceControls,
    createSegmentedControl(
      "Version shown",
      Object.fromEntries(Object.entries(VERSIONS).filter(([key]) => statistics[key])),
      version,
      (key) => navigate({ version: key }),
    ),
    shape.length > 2 &&
      axes.map((axis, sliceAxis) =>
        createSelectField(sliceAxis ? "Columns" : "Rows", dimensions, `${axis}`, {
          onchange: ({ target }) => navigate({ axes: replaceEntry(currentValue.axes, sliceAxis, target.value) }),
        }),
      ),
    shape.length > 0 &&
      h(
        "div",
        { class: "field" },
        "Element",
        h(
          "div",
          { class: "row compact" },
          shape.map((size, axis) =>
            h("input", {
              type: "number",
              min: 0,
              max: size - 1,
              value: at[axis],
              "aria-label": `Index in dimension ${axis}`,
              onchange: ({ target }) =>
                navigate({ at: replaceEntry(currentValue.at, axis, `${Math.trunc(target.value) || 0}`) }),
            }),
          ),
        ),
      ),
  );
}

/** @param {Api.Value} value @param {Api.ArraySlice} plane */
function createElementTable(value, { corner: [top, left], elements: rows, differs }) {
  const [row, column] = [0, 1].map((sliceAxis) => value.at[value.axes[sliceAxis]] ?? 0);
  const head = h(
    "tr",
    {},
    h("td"),
    rows[0].map((_, columnOffset) => h("th", { scope: "col" }, left + columnOffset)),
  );
  const marksChanges = value.version !== "difference";
  const body = rows.map((cells, rowOffset) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, top + rowOffset),
      cells.map((text, columnOffset) =>
        h(
          "td",
          {
            class: joinClassNames(marksChanges && differs[rowOffset][columnOffset] && "differs"),
            "aria-current": top + rowOffset === row && left + columnOffset === column,
          },
          createLink(
            getElementQuery(value, top + rowOffset, left + columnOffset),
            { title: differs[rowOffset][columnOffset] && "Changed by this pass" },
            text,
          ),
        ),
      ),
    ),
  );
  return h(
    "table",
    { class: "table element-table", "aria-label": "Exact elements" },
    h("thead", {}, head),
    h("tbody", {}, body),
  );
}

/** @param {Api.Value} value @param {Api.ArraySlice} plane @param {Palette} getColor */
function buildHeatMapFigure({ at, axes }, { heat, block: [dy, dx] }, getColor) {
  const maxMagnitude = Math.max(...heat.flat().map((cell) => Math.abs(cell ?? 0))) || 1;
  const colorscale = [
    [0, getColor("accent")],
    [0.5, getColor("page-background")],
    [1, getColor("red")],
  ];
  const [y, x] = [0, 1].map((sliceAxis) => at[axes[sliceAxis]] ?? 0);
  const cursor = {
    type: "rect",
    x0: x - dx / 2,
    x1: x + dx / 2,
    y0: y - dy / 2,
    y1: y + dy / 2,
    line: { color: getColor("text"), width: 1.5 },
  };
  const colorOptions = {
    colorscale,
    zmin: -maxMagnitude,
    zmax: maxMagnitude,
    colorbar: { thickness: 10, outlinewidth: 0, exponentformat: "e" },
  };
  /** @param {number} cells @param {number} step */
  const getTickOptions = (cells, step) => ({
    showgrid: false,
    zeroline: false,
    tickformat: "d",
    dtick: step * Math.ceil(cells / 8),
  });
  return {
    data: [
      {
        type: "heatmap",
        z: heat,
        dx,
        dy,
        x0: (dx - 1) / 2,
        y0: (dy - 1) / 2,
        hovertemplate: "[%{y:d}, %{x:d}] %{z:.6g}<extra></extra>",
        ...colorOptions,
      },
    ],
    x: getTickOptions(heat[0].length, dx),
    y: { ...getTickOptions(heat.length, dy), autorange: "reversed" },
    // Non-finite cells are not drawn, so they show the plot's background color.
    layout: { shapes: [cursor], plot_bgcolor: getColor(heat.flat().includes(null) ? "amber" : "surface") },
  };
}

/** @param {Api.Value} value @param {Palette} getColor */
function buildHistogramFigure({ edges, counts }, getColor) {
  const x = counts.map((_, bin) => edges[bin] / 2 + edges[bin + 1] / 2);
  const bars = {
    type: "bar",
    x,
    y: counts,
    marker: { color: getColor("accent") },
    hovertemplate: "%{y:,} near %{x:.4g}<extra></extra>",
  };
  return { data: [bars], x: { showgrid: false, exponentformat: "e" }, layout: { bargap: 0.08 } };
}

/** @param {Api.Value} value @param {string} name @param {string} downloadUrl The URL of the value's .npy file. */
export function showValue(value, name, downloadUrl) {
  const { plane, version, counts } = (currentValue = value);
  showSummary(value, name, downloadUrl);
  sliceCard.hidden = !plane || !value.at.length;
  histogramCard.hidden = sliceCard.hidden || !counts.length;
  if (!plane || !version || sliceCard.hidden) return null;
  renderSliceControls(value, version);
  updateChildren(elements, createElementTable(value, plane));
  return Promise.all([
    heatMap.draw((getColor) => buildHeatMapFigure(value, plane, getColor)),
    histogram.draw((getColor) => buildHistogramFigure(value, getColor)),
  ]);
}
