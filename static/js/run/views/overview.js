// The run's findings, configuration and pass summary.

import { h, updateChildren } from "../../lib/dom.js";
import {
  formatCount,
  formatDateTime,
  formatDuration,
  formatPlural,
  formatRelativeError,
  formatSigned,
} from "../../lib/format.js";
import { createBadge, createCard, createDefinitionList, createLoader, createTable } from "../../lib/widgets.js";
import { describeMethod, isNoOpStep, isSampledOnly } from "../context.js";
import { createFindingCards, fetchExcerpts } from "../findings.js";
import { buildRunApiUrl, createLink, getStepQuery } from "../router.js";

const panel = h("div", { class: "content-panel stack", tabindex: 0, role: "region", "aria-label": "Overview" });
const load = createLoader(panel);

/** @param {Api.Report} report */
function createConfigCard(report) {
  const { module, device, target, passes, inputs, dynamic_sizes, created, steps } = report;
  const sizes = Object.entries(dynamic_sizes).map(([name, size]) =>
    h("div", {}, h("code", {}, name), Array.isArray(size) ? ` has the shape [${size.join(", ")}]` : ` is ${size}`),
  );
  return createCard(
    "Configuration",
    createDefinitionList([
      ["Module", h("code", {}, module)],
      [
        "Instructions",
        `${formatCount(steps[0].instructions)} in the input, ${formatCount(steps[steps.length - 1].instructions)} after ${formatPlural(steps.length - 1, "pass", "passes")}`,
      ],
      ["Passes", passes && h("code", {}, passes)],
      ["Executed", `on the ${device === "cpu" ? "CPU" : "GPU"}, with the arithmetic of ${target}`],
      [
        "Inputs",
        inputs === "generated" && isSampledOnly(report)
          ? "generated for each changed region"
          : [`${inputs}; `, h("a", { href: buildRunApiUrl("/inputs.npz"), download: "inputs.npz" }, "download them")],
      ],
      ["Dynamic sizes", sizes.length > 0 && sizes],
      ["Started", formatDateTime(created)],
    ]),
  );
}

/** @param {Api.Report} report */
function createPassesCard(report) {
  const steps = report.steps.filter((step) => step.index && (!isNoOpStep(report, step) || step.declines));
  /** @param {Api.StepSummary} step */
  const getInstructionDelta = ({ index, instructions }) => instructions - report.steps[index - 1].instructions;
  /** @param {Api.StepSummary} step */
  const createCheckCell = ({ index, check, failed }) =>
    !failed && check === "diverges" && report.steps[index - 1].check === check
      ? h("span", { class: "muted" }, "still diverges")
      : createBadge(failed ? "failed" : check);
  /** @type {import("../../lib/widgets.js").Column<Api.StepSummary>[]} */
  const columns = [
    { title: "Step", className: "number", cell: ({ index }) => index },
    { title: "Pass", cell: ({ index, pass }) => createLink(getStepQuery(index), {}, pass) },
    { title: "Rewrites", className: "number", cell: ({ rewrites }) => rewrites > 0 && formatCount(rewrites) },
    { title: "Declined", className: "number", cell: ({ declines }) => declines > 0 && formatCount(declines) },
    {
      title: "Instructions",
      className: "number",
      cell: (step) => getInstructionDelta(step) !== 0 && formatSigned(getInstructionDelta(step)),
    },
    { title: "Time", className: "number", cell: ({ seconds }) => formatDuration(seconds) },
    { title: "Error", className: "number", cell: (step) => formatRelativeError(step.error) },
    { title: "Method", cell: ({ method }) => method && h("span", { title: describeMethod(method) }, method) },
    { title: "Check", cell: createCheckCell },
  ];
  return (
    steps.length > 0 &&
    createCard(
      "Pass summary",
      h(
        "div",
        { class: "scrollable", tabindex: 0 },
        createTable(
          columns.filter(({ cell }) => steps.some(cell)),
          steps,
        ),
      ),
    )
  );
}

/** @type {import("../context.js").View} */
export const overviewView = {
  title: "Overview",
  isFullWidth: true,
  elements: [panel],
  getJsonUrl: () => buildRunApiUrl(),
  update: ({ report }) =>
    load(fetchExcerpts(report), (excerpts) =>
      updateChildren(panel, createFindingCards(report, excerpts), createConfigCard(report), createPassesCard(report)),
    ),
};
