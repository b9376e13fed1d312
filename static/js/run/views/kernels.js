// A snapshot's kernels, with their costs, outputs, CUDA source and PTX.

import { fetchCached } from "../../lib/api.js";
import { createChart, escapeLabel } from "../../lib/charts.js";
import { h, updateChildren } from "../../lib/dom.js";
import {
  formatBytes,
  formatCount,
  formatDuration,
  formatFloat,
  formatPlural,
  formatSentence,
  formatWithSiPrefix,
} from "../../lib/format.js";
import { createCodeListing } from "../../lib/highlight.js";
import {
  createCard,
  createDefinitionList,
  createEmptyState,
  createLoader,
  createSegmentedControl,
  createTable,
} from "../../lib/widgets.js";
import { fetchInstruction } from "../context.js";
import { buildStepApiUrl, createLink, getInstructionQuery, getStepQuery, navigate, route } from "../router.js";

/** @typedef {import("../context.js").Context} Context */
/**
 * @typedef {object} SortableColumn
 * @property {string} title
 * @property {(kernel: Api.Kernel) => string | number | null} getSortKey
 * @property {(kernel: Api.Kernel) => import("../../lib/dom.js").Child} cell
 */

const MAX_ROWS = 300;
const KERNEL_PASS = "fusions-to-kernels";
const [caption, rows, details] = [
  h("p", { class: "muted" }),
  h("div", { class: "scrollable kernel-list", tabindex: 0 }),
  h("section", { class: "card stack" }),
];
const roofline = createChart("Each kernel against the roofline", ({ customdata }) =>
  navigate(getInstructionQuery(customdata)),
);
const rooflineCard = createCard("Roofline", roofline.element);
const cards = [createCard("Kernels", caption, rows), details, rooflineCard];
const panel = h("div", { class: "content-panel stack" });
const [load, loadDetails] = [createLoader(panel), createLoader(details)];

/** @param {number[] | null} sizes */
const formatLaunchSize = (sizes) => sizes && (sizes[1] * sizes[2] > 1 ? `(${sizes.join(", ")})` : sizes[0]);

/** @param {Api.Kernel} kernel */
const getTotalSeconds = ({ seconds, calls }) => seconds && seconds * (calls ?? 1);

/** @type {Record<string, SortableColumn>} */
const COLUMNS = {
  name: {
    title: "Name",
    getSortKey: ({ name }) => name,
    cell: ({ name, note }) => [
      createLink(getInstructionQuery(name), { class: "mono" }, name),
      note && h("div", { class: "status-text drifts" }, formatSentence(note)),
    ],
  },
  role: {
    title: "Launch",
    getSortKey: ({ role }) => role,
    cell: ({ role, grid, block }) => (grid ? `${formatLaunchSize(grid)} × ${formatLaunchSize(block)} threads` : role),
  },
  time: {
    title: "Total time",
    getSortKey: getTotalSeconds,
    cell: (kernel) =>
      formatDuration(getTotalSeconds(kernel)) +
      ((kernel.calls ?? 1) > 1 ? ` in ${formatCount(kernel.calls ?? 1)} calls` : ""),
  },
  bytes: { title: "Bytes", getSortKey: (kernel) => kernel.bytes, cell: (kernel) => formatBytes(kernel.bytes) },
  flops: { title: "FLOPs", getSortKey: ({ flops }) => flops, cell: ({ flops }) => formatWithSiPrefix(flops) },
  roofline: {
    title: "Roofline",
    getSortKey: ({ roofline: fraction }) => fraction,
    cell: ({ roofline: fraction, bound }) => (fraction === null ? "–" : `${Math.round(100 * fraction)}% ${bound}`),
  },
};

/**
 * Return the table of `kernels`. The `sort` query parameter is a column key, with `-` for descending order.
 * @param {Api.Kernel[]} kernels
 * @param {string | null} selectedName
 */
function createKernelTable(kernels, selectedName) {
  const sort = route.get("sort") ?? (kernels.some(getTotalSeconds) ? "-time" : "-bytes");
  const [key, sign] = [sort.replace("-", ""), sort.startsWith("-") ? -1 : 1];
  const getSortKey = Object.hasOwn(COLUMNS, key) ? COLUMNS[key].getSortKey : () => 0;
  const sorted = kernels.toSorted((a, b) => {
    const [x, y] = [getSortKey(a) ?? 0, getSortKey(b) ?? 0];
    return sign * (typeof x === "number" ? x - Number(y) : x.localeCompare(String(y), "en", { numeric: true }));
  });
  const columns = Object.entries(COLUMNS).map(([columnKey, { title, cell }], index) => {
    const isNumber = index > 1;
    const next = (columnKey === key ? sign > 0 : isNumber) ? `-${columnKey}` : columnKey;
    const arrow = columnKey === key && h("span", { "aria-hidden": "true" }, sign > 0 ? "↑" : "↓");
    const button = h("button", { class: "subtle", onclick: () => navigate({ sort: next }) }, title, arrow);
    return {
      title: button,
      cell,
      className: isNumber ? "number" : "",
      sort: arrow ? (sign > 0 ? "ascending" : "descending") : undefined,
    };
  });
  const visibleKernels = sorted.filter(({ name }, index) => index < MAX_ROWS || name === selectedName);
  return createTable(columns, visibleKernels, ({ name }) => name === selectedName, "dense");
}

/** @param {Api.Timings} response */
function describeKernels({ kernels, clock, seconds, problem }) {
  const totalTime = seconds === null ? "" : `, ${formatDuration(seconds)} in total`;
  const clocks = { cpu: "Timed on the CPU, in NumPy; a roofline needs a GPU.", gpu: "Timed on the GPU." };
  return [
    `${formatPlural(kernels.length, "kernel or call", "kernels and calls")}${totalTime}. `,
    kernels.length > MAX_ROWS && `The first ${MAX_ROWS} in this order are listed. `,
    problem ? `Not all kernels were timed: ${problem}.` : clock ? clocks[clock] : "Timing the kernels…",
  ];
}

/**
 * @param {Api.Timings} response
 * @param {string | null} selectedName
 * @param {import("../../lib/charts.js").ColorResolver} getColor
 */
function buildRooflineFigure({ kernels, peak_flops, peak_bytes_per_second }, selectedName, getColor) {
  const timed = kernels.filter((kernel) => kernel.seconds && kernel.flops && kernel.bytes);
  const intensities = timed.map((kernel) => kernel.flops / kernel.bytes);
  const [peak, bandwidth] = [peak_flops ?? 1, peak_bytes_per_second ?? 1];
  const ridge = peak / bandwidth;
  const corners = [Math.min(ridge, ...intensities) / 2, ridge, Math.max(ridge, ...intensities) * 2];
  const roof = {
    x: corners,
    y: corners.map((x) => Math.min(peak, x * bandwidth)),
    mode: "lines",
    line: { color: getColor("muted") },
    hoverinfo: "skip",
  };
  const points = {
    x: intensities,
    y: timed.map(({ flops, seconds }) => flops / (seconds ?? 1)),
    customdata: timed.map(({ name }) => name),
    hovertext: timed.map(({ name }) => escapeLabel(name)),
    hoverinfo: "text",
    mode: "markers",
    marker: { color: timed.map(({ name }) => getColor(name === selectedName ? "red" : "accent")), size: 7 },
  };
  const axis = { type: "log", dtick: 1, tickformat: "~s" };
  return {
    data: [roof, points],
    x: { ...axis, title: { text: "FLOPs per byte" } },
    y: { ...axis, title: { text: "FLOPs per second" } },
  };
}

/** @param {Api.Kernel} kernel @param {Api.KernelCode} code */
function showDetails({ name, operation, runs_on, selected_algorithm, outputs }, code) {
  const texts = { ...(code.source && { source: "CUDA source" }), ...(code.ptx && { ptx: `PTX for ${code.target}` }) };
  const language = code.ptx && (route.has("ptx") || !code.source) ? "ptx" : "source";
  const text = code[language];
  const outputRows = outputs.map(({ type, min, max, not_finite }) =>
    h(
      "div",
      {},
      h("code", {}, type),
      min !== null && ` from ${formatFloat(min)} to ${formatFloat(max)}`,
      not_finite > 0 && `, ${formatCount(not_finite)} not finite`,
    ),
  );
  updateChildren(
    details,
    h(
      "div",
      { class: "row" },
      h("h2", { class: "mono strong truncate grow" }, name),
      text &&
        createSegmentedControl("Language", texts, language, (key) => navigate({ ptx: key === "ptx" ? "1" : null })),
    ),
    createDefinitionList([
      ["Operation", runs_on ? `${operation}, run by ${runs_on}` : operation],
      ["Algorithm", selected_algorithm !== null && selected_algorithm >= 0 && `${selected_algorithm}`],
      [
        "Resources",
        code.registers !== null &&
          `${code.registers} registers, ${formatBytes(code.shared_bytes)} shared, ${formatBytes(code.spill_bytes)} spilled`,
      ],
      ["Output", outputRows.length > 0 && [...outputRows, createLink({ view: "values" }, {}, "Show the elements")]],
    ]),
    code.problem && h("p", { class: "muted" }, formatSentence(code.problem)),
    text && createCodeListing(text, `Code of ${name}`),
  );
}

/**
 * Return the kernel that is or contains the selected instruction, or null.
 * @param {Context} context
 * @param {Api.Kernel[]} kernels
 */
async function findSelectedKernel({ report, step, selected }, kernels) {
  if (selected === null) return null;
  const { owners } = await fetchInstruction(report, step.index, selected).catch(() => ({ owners: [] }));
  return kernels.find(({ name }) => [selected, ...owners].includes(name)) ?? null;
}

/** Return a link to the later step that generates kernels, if there is one. @param {Context} context */
function createSourceHint({ report, step }) {
  const later = report.steps.find(({ pass, changed }) => pass === KERNEL_PASS && changed);
  if (report.kind !== "module" || !later || later.index <= step.index) return null;
  return [
    " CUDA source is available from ",
    createLink(getStepQuery(later.index), {}, `${later.pass}, step ${later.index}`),
    ".",
  ];
}

/** @param {Context} context @param {Api.Timings} response @param {Api.Kernel | null} kernel */
function renderKernels(context, response, kernel) {
  const [{ step }, hint] = [context, createSourceHint(context)];
  if (!response.kernels.length) return updateChildren(panel, createEmptyState("This snapshot has no kernels.", hint));
  if (cards[0].parentNode !== panel) panel.replaceChildren(...cards);
  const selectedName = kernel?.name ?? null;
  updateChildren(caption, describeKernels(response), hint);
  updateChildren(rows, createKernelTable(response.kernels, selectedName));
  const row = /** @type {HTMLElement | null} */ (rows.querySelector("[aria-current]"));
  if (row && Math.abs(row.offsetTop - rows.scrollTop - rows.clientHeight / 2) > rows.clientHeight / 2)
    rows.scrollTop = row.offsetTop - rows.clientHeight / 2;
  details.hidden = !kernel;
  rooflineCard.hidden = !response.peak_flops;
  return Promise.all([
    kernel &&
      loadDetails(fetchCached(buildStepApiUrl(step.index, "kernel", { name: kernel.name })), (code) =>
        showDetails(kernel, code),
      ),
    response.peak_flops && roofline.draw((getColor) => buildRooflineFigure(response, selectedName, getColor)),
  ]);
}

/** @type {Context} */
let currentContext;
/** The indices of the steps whose timings have been fetched. @type {Set<number>} */
const timedSteps = new Set();

/** @type {import("../context.js").View} */
export const kernelsView = {
  title: "Kernels",
  elements: [panel],
  getJsonUrl: ({ step }) => buildStepApiUrl(step.index, "kernels"),
  /** Render the untimed list first, and again when the timings arrive. */
  async update(context) {
    const { step, report } = (currentContext = context);
    for (const timed of timedSteps.has(step.index) ? [null] : [false, null]) {
      const response = fetchCached(buildStepApiUrl(step.index, "kernels", { timed }), report.status);
      const responseWithSelection = response.then(async (kernelList) => ({
        kernelList,
        kernel: await findSelectedKernel(context, kernelList.kernels),
      }));
      if (timed === null)
        await response.then(
          () => timedSteps.add(step.index),
          () => {},
        );
      if (currentContext === context)
        await load(responseWithSelection, ({ kernelList, kernel }) => renderKernels(context, kernelList, kernel));
    }
  },
};
