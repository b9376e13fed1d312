// One card for each finding of a report, with its evidence.

import { fetchCached } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { formatRelativeError, formatSentence } from "../lib/format.js";
import { createCodeListing } from "../lib/highlight.js";
import { createCard, createDefinitionList } from "../lib/widgets.js";
import { buildRunApiUrl, buildStepApiUrl, createLink, getInstructionQuery } from "./router.js";

/** @typedef {import("../lib/dom.js").Child} Child */
/** @typedef {[string, Child][]} Rows */
/** @typedef {Record<string, Record<string, string>>} Excerpts Line texts by file name and line number. */

const EXCERPTS_FILE = "source_excerpts.json";
const CONTEXT_LINES = 4;
const MAX_WIDENED_INSTRUCTIONS = 12;

/** Return the source lines that `passlens record` saved. @param {Api.Report} report @returns {Promise<Excerpts>} */
export async function fetchExcerpts({ attachments }) {
  if (!attachments.includes(EXCERPTS_FILE)) return {};
  return fetchCached(buildRunApiUrl("/file", { name: EXCERPTS_FILE }))
    .then((text) => JSON.parse(text) ?? {})
    .catch(() => ({}));
}

/** Return the base name and line of `source`, with the path as its tooltip. @param {Api.SourceLocation | null} source */
export const createSourceLabel = (source) =>
  source && h("code", { class: "muted", title: source.file }, `${source.file.split("/").at(-1)}:${source.line}`);

/** @param {Api.SourceLocation} source @param {Excerpts} excerpts */
function createExcerpt({ file, line }, excerpts) {
  const lines = Object.entries(excerpts[file] ?? {})
    .filter(([number]) => Math.abs(Number(number) - line) <= CONTEXT_LINES)
    .map(([number, text]) => h(Number(number) === line ? "mark" : "span", {}, `${number.padStart(4)}  ${text}\n`));
  return lines.length > 0 && h("pre", { class: "listing excerpt", tabindex: 0 }, lines);
}

/** @param {number} step @param {string} name @param {string} label */
export const createInstructionLink = (step, name, label = name) =>
  createLink({ ...getInstructionQuery(name), step, view: "graph" }, { class: "mono" }, label);

/**
 * Return the finding's two values, linked to its element. The server supplies the element, part and iteration.
 * @param {Api.FindingReport} finding
 * @param {[string, string]} labels The words that follow the `before` and the `after` value.
 * @param {import("./router.js").Query} query
 */
function createValuesLink({ step, name, part, element, turn, before, after }, labels, query) {
  if (!name || !after) return null;
  const values = before ? `${before} ${labels[0]} and ${after} ${labels[1]}` : after;
  const position = [element?.length && ` at [${element.join(", ")}]`, part.length && ` of tuple element ${part}`];
  const selection = { ...getInstructionQuery(name), at: element?.map(String), turn, version: null };
  return createLink(
    { ...selection, step, view: "values", float64: null, ordinary: "1", ...query },
    {},
    values + position.filter(Boolean).join(""),
  );
}

/**
 * @param {string} title
 * @param {string | null} note
 * @param {Api.FindingReport} finding
 * @param {Excerpts} excerpts
 * @param {Rows} evidence
 * @param {Child} listing
 */
function createFindingCard(title, note, finding, excerpts, evidence, listing = null) {
  const { step, pass, name, label, rule, snapshot, inside, turn, counterpart, cause, source, range } = finding;
  const operands = finding.operands.map(({ instruction, value }) =>
    h("div", {}, h("code", {}, instruction), ` = ${value}`),
  );
  const details = createDefinitionList([
    ["Pass", createLink({ ...getInstructionQuery(null), step, view: "graph" }, {}, `${pass}, step ${step}`)],
    ["Candidate steps", range && `steps ${range[0].step} to ${range[1].step}, since only the last could be checked`],
    ["Instruction", name && createInstructionLink(step, name, label ?? name)],
    ["Inside", inside.length > 0 && h("code", {}, inside.join(" in "))],
    ["Loop iteration", turn],
    ["Before the pass", counterpart && counterpart !== name && h("code", {}, counterpart)],
    ["Cause", cause && `It ${cause}.`],
    ["Operands", operands.length > 0 && operands],
    ...evidence,
    ["Recorded execution", finding.execution],
    ["Rule", rule],
    ["File", snapshot && h("code", {}, snapshot)],
    ["Source", createSourceLabel(source)],
  ]);
  return createCard(
    title,
    note && h("p", {}, formatSentence(note)),
    h("div", { class: "finding-columns" }, details, source && createExcerpt(source, excerpts), listing),
  );
}

/** @param {Api.FindingReport} finding @returns {Rows} */
function listDivergenceEvidence(finding) {
  const { step, provoked, region_only } = finding;
  const download = h("a", { href: buildStepApiUrl(step, "inputs.npz"), download: "inputs.npz" }, "download them");
  return [
    ["Values", createValuesLink(finding, ["before", "after"], { float64: "1", ordinary: null })],
    [
      "Inputs",
      region_only
        ? "generated for the changed region alone, so the whole module's values may not show it"
        : provoked && ["generated edge cases; ", download],
    ],
  ];
}

/** @param {Api.FindingReport} finding @returns {Rows} */
function listRoundingEvidence(finding) {
  const { step, name } = finding;
  const query = { ...getInstructionQuery(name), step, float64: null };
  const valuesLink = name && createLink({ ...query, view: "values" }, {}, "before and after the pass");
  return [["Values", createValuesLink(finding, ["before", "after"], {}) ?? valuesLink]];
}

/** @param {Api.PrecisionLossReport} loss @returns {Rows} */
function listPrecisionEvidence(loss) {
  const { step, output, error, widening } = loss;
  const query = { ...getInstructionQuery(null), step, view: "precision", output };
  const widened = widening?.instructions
    .slice(0, MAX_WIDENED_INSTRUCTIONS)
    .map(({ instruction, source }) =>
      h("div", {}, createInstructionLink(step, instruction), " ", createSourceLabel(source)),
    );
  const omittedCount = (widening?.instructions.length ?? 0) - MAX_WIDENED_INSTRUCTIONS;
  return [
    ["Values", createValuesLink(loss, ["in float64", "as declared"], {})],
    [
      "Error",
      createLink(query, {}, `${error === null ? "not finite" : formatRelativeError(error)} in output ${output}`),
    ],
    [
      "Remedy",
      widening && [
        `The error falls to ${formatRelativeError(widening.error)} with these instructions in ${widening.type}`,
        widening.is_minimal ? ":" : "; fewer may suffice:",
        widened ?? null,
        omittedCount > 0 && `and ${omittedCount} more`,
      ],
    ],
  ];
}

/** @param {Api.Report} report @param {Excerpts} excerpts */
function createBackendCard({ first_backend_fault: fault, verdict, reason, steps }, excerpts) {
  const title = "A fault in the back end";
  if (fault)
    return createFindingCard(
      title,
      reason,
      fault,
      excerpts,
      [["Values", createValuesLink(fault, ["expected", "computed"], {})]],
      h(
        "details",
        {},
        h("summary", {}, "A module of this instruction alone"),
        createCodeListing(fault.reproducer, "The reproducer"),
      ),
    );
  const query = { ...getInstructionQuery(null), step: steps.length - 1, view: "values" };
  return (
    verdict === "backend" &&
    createCard(
      title,
      h("p", {}, reason),
      h("p", {}, createLink(query, {}, "The outputs that the last snapshot should give")),
      h("p", { class: "muted" }, h("code", {}, "passlens record"), " runs the real compiler to find the instruction."),
    )
  );
}

/** @param {Api.Workaround} workaround */
const createWorkaroundCard = ({ reason, xla_flags, confirmed }) =>
  createCard(
    confirmed ? "A confirmed workaround" : "No confirmed workaround",
    h("p", {}, reason),
    createDefinitionList([["XLA_FLAGS", xla_flags && h("code", {}, xla_flags)]]),
  );

/** @param {string[]} targets */
const createAssumedCallsCard = (targets) =>
  createCard(
    "Assumed calls",
    h("p", {}, "These calls were not executed. Each was treated as an unknown function of its operands."),
    targets.map((target) => h("code", {}, target)),
  );

/** Return the cards of `report`, most serious first. @param {Api.Report} report @param {Excerpts} excerpts */
export function createFindingCards(report, excerpts) {
  const { steps, first_divergence: divergence, first_precision_loss: loss, workaround, assumed_calls } = report;
  /** @param {string} title @param {Api.FindingReport | null} finding @param {string | null | undefined} note */
  const createRoundingCard = (title, finding, note) =>
    finding && createFindingCard(title, note ?? null, finding, excerpts, listRoundingEvidence(finding));
  const { first_instability: instability, first_drift } = report;
  const isSameFinding = first_drift?.step === instability?.step && first_drift?.name === instability?.name;
  const drift = isSameFinding ? null : first_drift;
  return [
    divergence &&
      createFindingCard(
        "The first divergence",
        steps[divergence.step].note,
        divergence,
        excerpts,
        listDivergenceEvidence(divergence),
      ),
    createBackendCard(report, excerpts),
    workaround && createWorkaroundCard(workaround),
    createRoundingCard(
      "The first instability",
      instability,
      report.verdict === "unstable" ? report.reason : instability && steps[instability.step].note,
    ),
    createRoundingCard("The first drift", drift, drift && steps[drift.step].note),
    createRoundingCard("The first NaN or infinity", report.first_nan, null),
    loss && createFindingCard("The first loss of precision", null, loss, excerpts, listPrecisionEvidence(loss)),
    assumed_calls.length > 0 && createAssumedCallsCard(assumed_calls),
  ];
}
