// The selected instruction's value or, without a selection, the snapshot's outputs.

import { fetchCached } from "../../lib/api.js";
import { h, updateChildren } from "../../lib/dom.js";
import { formatCount, formatFloat, formatRelativeError } from "../../lib/format.js";
import {
  createCard,
  createCheckIcon,
  createEmptyState,
  createIcon,
  createLoader,
  createTable,
} from "../../lib/widgets.js";
import { describeMissingOutputs } from "../context.js";
import { buildStepApiUrl, createLink, getInstructionQuery, getSelectionQuery, route } from "../router.js";
import { showValue, valueCards } from "./value-details.js";

const panel = h("div", { class: "content-panel stack" });
const samplePanel = h("div", { class: "content-panel stack" });
const load = createLoader(panel);

/** @param {Api.OutputSummary[]} outputs @param {import("../context.js").Context} context */
function createOutputTable(outputs, context) {
  /**
   * An output can be one element of a tuple, identified as `pair#1` or by its index among outputs of one name.
   * @param {Api.OutputSummary} output
   */
  function getOutputQuery({ name, index }) {
    const [instructionName, part = index - outputs.findIndex((other) => other.name === name)] = name.split("#");
    return { ...getInstructionQuery(instructionName), part };
  }
  /** @type {import("../../lib/widgets.js").Column<Api.OutputSummary>[]} */
  const columns = [
    { title: "Output", cell: ({ index, check }) => [createCheckIcon(check), ` ${index}`] },
    { title: "Instruction", cell: (output) => createLink(getOutputQuery(output), { class: "mono" }, output.name) },
    {
      title: "Type",
      className: "mono",
      cell: ({ type, missing, not_finite }) => [
        type,
        (missing || not_finite > 0) &&
          h("div", { class: "status-text drifts" }, missing ?? `${formatCount(not_finite)} not finite`),
      ],
    },
    { title: "Min", className: "number", cell: ({ min }) => formatFloat(min) },
    { title: "Max", className: "number", cell: ({ max }) => formatFloat(max) },
    { title: "Error", className: "number", cell: (output) => formatRelativeError(output.error) },
  ];
  const hint = h("p", { class: "muted" }, "Choose an output, or select any instruction, to see its elements.");
  return createCard(
    "Outputs",
    ...(outputs.length
      ? [hint, h("div", { class: "scrollable" }, createTable(columns, outputs))]
      : [createEmptyState(describeMissingOutputs(context))]),
  );
}

/** @param {Api.SampledElement[]} samples */
function createSampleTable(samples) {
  /** @type {import("../../lib/widgets.js").Column<Api.SampledElement>[]} */
  const columns = [
    {
      title: "Element",
      className: "mono",
      cell: ({ element, before, after }) => [
        createCheckIcon(before === after ? "agrees" : "diverges"),
        ` [${element.join(", ")}]`,
      ],
    },
    { title: "Before", className: "number", cell: ({ before }) => before },
    { title: "After", className: "number", cell: ({ after }) => after },
  ];
  return createCard(
    `Sampled elements of ${samples[0].instruction}`,
    h("p", { class: "muted" }, "In float64, on generated values at the boundary of the changed region."),
    h("div", { class: "scrollable" }, createTable(columns, samples)),
  );
}

/** Return a note if the step's values are not those of the run's ordinary inputs. @param {import("../context.js").Context} context */
function createInputsNote({ report, step }) {
  if (!report.first_divergence?.provoked || report.first_divergence.region_only) return null;
  if (step.check !== "diverges" || route.has("ordinary")) return null;
  const link = h("a", { href: buildStepApiUrl(step.index, "inputs.npz"), download: "inputs.npz" }, "generated inputs");
  return h("span", { class: "muted" }, "On the ", link, " that exposed the divergence.");
}

/** @param {string} name */
const getValueQuery = (name) => ({
  name,
  part: route.get("part"),
  turn: route.get("turn"),
  float64: route.has("float64") || null,
  ordinary: route.has("ordinary") || null,
});

/** @type {import("../context.js").View} */
export const valuesView = {
  title: "Values",
  elements: [samplePanel, panel],
  getJsonUrl({ step, selected }) {
    if (selected === null) return buildStepApiUrl(step.index, "outputs");
    return buildStepApiUrl(step.index, "value", {
      ...getValueQuery(selected),
      version: route.get("version"),
      at: route.getAll("at"),
      axes: route.getAll("axes"),
    });
  },
  update(context) {
    const { report, step, selected } = context;
    const samples = report.first_divergence?.step === step.index ? report.first_divergence.samples : [];
    updateChildren(samplePanel, samples.length > 0 && createSampleTable(samples));
    samplePanel.hidden = !samples.length;
    return load(fetchCached(this.getJsonUrl(context)), (response) => {
      if (selected === null)
        return updateChildren(panel, createInputsNote(context), createOutputTable(response, context));
      const backLink = createLink(getSelectionQuery(null), { class: "row compact" }, createIcon("left"), "All outputs");
      const header = h("div", { class: "row wrap" }, backLink, createInputsNote(context));
      if (valueCards[0].parentNode === panel) panel.firstElementChild?.replaceWith(header);
      else panel.replaceChildren(header, ...valueCards);
      return showValue(
        response,
        selected,
        buildStepApiUrl(step.index, "value.npy", { ...getValueQuery(selected), part: response.part }),
      );
    });
  },
};
