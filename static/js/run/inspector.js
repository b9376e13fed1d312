// The sidebar section with the details of the selected instruction.

import { fetchCached, ROOT, submitRuns } from "../lib/api.js";
import { getById, h, joinClassNames, updateChildren } from "../lib/dom.js";
import { formatCount, formatSentence } from "../lib/format.js";
import { createDefinitionList, createIconButton, createLoader, STATUS_SYMBOLS } from "../lib/widgets.js";
import { fetchInstruction, getFocus } from "./context.js";
import {
  buildRunApiUrl,
  createLink,
  getInstructionQuery,
  getSelectionQuery,
  getStepQuery,
  navigate,
  RESET_VIEW_QUERY,
  route,
} from "./router.js";

/** @typedef {import("./context.js").Context} Context */
/** @typedef {import("./context.js").View} View */
/** @typedef {import("../lib/dom.js").Child} Child */

const panel = getById("inspector");
const load = createLoader(panel);
const TRITON_LOG = /^(.+?)(?:\.triton-to-llvm\.txt|_impl\.triton-passes\.log)$/;
const EVENT_STATUS_CLASSES = {
  created: "added",
  replaced: "changed",
  removed: "removed",
  moved: "fused",
  changed: "changed",
  "took over": "same",
  renamed: "same",
  declined: "declined",
};
/** @type {Api.Instruction | null} */
let currentInstruction = null;
/** @type {Context} */
let currentContext;

/**
 * Return the query that selects `name`, and moves `view` only if it does not draw `name`.
 * @param {View} view
 * @param {string} name
 */
export const getRevealQuery = (view, name) => ({
  ...(view.getPinQuery?.(name) ?? RESET_VIEW_QUERY),
  ...getSelectionQuery(name),
});

/** @param {Context} context */
export const clearSelection = (context) =>
  navigate({ ...getSelectionQuery(null), focus: route.has("group") ? null : getFocus(context) });

/** @param {View} view @param {"operands" | "users"} direction */
export function selectNeighbor(view, direction) {
  const next = currentInstruction?.[direction][0];
  if (next) navigate(getRevealQuery(view, next.name));
}

/** @param {string} title @param {Child[]} children */
const createSection = (title, ...children) => h("div", {}, h("h3", { class: "label" }, title), ...children);

/** @param {View} view @param {Api.InstructionRef} reference */
const createInstructionRef = (view, { name, type, value, status }, className = "") =>
  h(
    "li",
    { class: joinClassNames("instruction-ref row", status, className) },
    status in STATUS_SYMBOLS && h("span", { class: "status-symbol", title: status }, STATUS_SYMBOLS[status]),
    createLink(getRevealQuery(view, name), { class: "mono truncate" }, name),
    h("code", { class: "muted truncate", title: type }, value === null ? type : `${value} : ${type}`),
  );

/** @param {Api.Attribute} attribute @returns {[string, Child]} */
function createAttributeRow({ name, value, before }) {
  if (value === before) return [name, h("code", {}, value)];
  return [name, h("code", {}, h("del", {}, before ?? "unset"), " → ", h("ins", {}, value ?? "unset"))];
}

/** @param {Api.HistoryEvent} event */
function describeEvent({ what, name, others, reason }) {
  const [subject, objects] = [h("code", {}, name), h("code", {}, others.join(", "))];
  if (what === "declined") return ["Declined: ", formatSentence(reason)];
  if (what === "replaced") return [subject, " became ", objects];
  if (what === "renamed") return [subject, " was renamed ", objects];
  if (what === "moved") return [subject, " moved into ", objects];
  if (what === "took over") return [subject, " took over the uses of ", objects];
  return [subject, ` was ${what}`];
}

/** @param {Api.Instruction} instruction @param {Context} context */
function createHistory({ history: events, trail }, { report, step }) {
  /** @param {number} index @param {string} statusClass @param {Child} text @param {string} rule */
  const createItem = (index, statusClass, text, rule) =>
    h(
      "li",
      { class: statusClass, "aria-current": index === step.index && "step" },
      createLink(getStepQuery(index), {}, report.steps[index]?.pass),
      h("span", { class: "muted" }, rule && ` · ${rule}`),
      h("div", {}, text),
    );
  const start = trail[0] !== null && createItem(0, "same", ["Its name in the input is ", h("code", {}, trail[0])], "");
  // An MLIR log renumbers values at almost every step, so its renames are omitted.
  const items = events
    .filter(({ what }) => what !== "renamed" || report.kind !== "log")
    .map((event) => createItem(event.step, EVENT_STATUS_CLASSES[event.what], describeEvent(event), event.rule));
  return createSection("History", h("ol", { class: "history" }, start, items));
}

/** @param {string} name @param {string} status */
const createHeading = (name, status) =>
  h(
    "div",
    { class: "row" },
    h("h2", { class: "mono strong grow" }, name),
    status in STATUS_SYMBOLS && h("span", { class: `status-label ${status}` }, `${STATUS_SYMBOLS[status]} ${status}`),
    createIconButton("close", "Clear the selection", () => clearSelection(currentContext)),
  );

/**
 * Return a button that opens XLA's log of the Triton passes on the fusion `name` as a run, if the dump has that log.
 * @param {string} name
 * @param {readonly string[]} attachments
 */
function createTritonButton(name, attachments) {
  const kernel = name.replace(/\W/g, "_");
  const log = attachments.find((file) => TRITON_LOG.exec(file)?.[1].replace(/\W/g, "_") === kernel);
  if (log === undefined) return false;
  const submitLog = async () => {
    const fields = new FormData();
    fields.set("file", new File([await fetchCached(buildRunApiUrl("/file", { name: log }))], log));
    return submitRuns("/runs", fields);
  };
  const onclick = () => load(submitLog(), ([run]) => location.assign(`${ROOT}${run.url}`));
  return h("div", {}, h("button", { type: "button", onclick }, "Open its Triton stages"));
}

/** @param {Api.Instruction} instruction @param {Context} context @param {View} view */
function createDetails(instruction, context, view) {
  const {
    name,
    status,
    attributes,
    operands,
    former_operands,
    users,
    user_count,
    inside,
    owners: [owner],
    source,
  } = instruction;
  /** @param {string} title @param {Api.InstructionRef[]} current @param {Api.InstructionRef[]} former */
  const createRefList = (title, current, former = []) =>
    current.length + former.length > 0 &&
    createSection(
      title,
      h(
        "ul",
        {},
        current.map((reference) => createInstructionRef(view, reference)),
        former.map((reference) => createInstructionRef(view, reference, "former-operand")),
      ),
    );
  const declined = instruction.history.filter(({ what, step }) => what === "declined" && step === context.step.index);
  return [
    createHeading(name, status),
    ...declined.map(({ rule, reason }) =>
      h("p", { class: "note declined" }, h("strong", {}, `${rule} declined: `), `${reason}.`),
    ),
    createDefinitionList([
      ...attributes.map(createAttributeRow),
      ["inside", owner && !owner.startsWith("@") && createLink(getInstructionQuery(owner), { class: "mono" }, owner)],
      ["source", source?.file && h("code", {}, `${source.file}:${source.line}`)],
      [
        "scope",
        source?.scope &&
          h(
            "code",
            {},
            source.scope.split(/(?<=\/)/).map((part) => [part, h("wbr")]),
          ),
      ],
    ]),
    instruction.kind === "fusion" && createTritonButton(name, context.report.attachments),
    createRefList("Operands", operands, former_operands),
    createRefList(user_count > users.length ? `Users, ${users.length} of ${formatCount(user_count)}` : "Users", users),
    createRefList("Yields", inside),
    createHistory(instruction, context),
  ];
}

/** @param {Context} context @param {View} view */
export function showInspector(context, view) {
  const { report, step, selected } = (currentContext = context);
  const name = route.get("sel");
  panel.hidden = name === null;
  currentInstruction = null;
  if (name === null) return null;
  if (selected !== null) {
    return load(fetchInstruction(report, step.index, selected), (instruction) =>
      updateChildren(panel, createDetails((currentInstruction = instruction), context, view)),
    );
  }
  const missingNotice = h("p", { class: "note" }, "This step has no corresponding instruction.");
  return load(fetchInstruction(report, route.getNumber("since") ?? step.index, name), (instruction) =>
    updateChildren(panel, createHeading(name, ""), missingNotice, createHistory(instruction, context)),
  );
}
