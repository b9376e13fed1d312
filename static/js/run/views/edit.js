// Starts a new run from a step, with an edited module or pass list.

import { buildApiUrl, fetchCached, ROOT, sendRequest, submitRuns } from "../../lib/api.js";
import { h, updateChildren } from "../../lib/dom.js";
import { createPlatformFields } from "../../lib/platform-fields.js";
import { confirmUnload } from "../../lib/unload-guard.js";
import {
  createCard,
  createEmptyState,
  createErrorMessage,
  createIconButton,
  createLoader,
  createSegmentedControl,
} from "../../lib/widgets.js";
import { buildRunApiUrl, buildStepApiUrl, navigate, route, RUN_ID } from "../router.js";

/** @typedef {import("../context.js").Context} Context */
/** @typedef {Api.PassEntry & {isEnabled: boolean}} PlannedPass */

/** A textarea with more characters than this freezes the tab. */
const MAX_EDITOR_CHARACTERS = 3_000_000;
const toolbar = h("div", { class: "toolbar row" });
const panel = h("div", { class: "content-panel stack" });
const load = createLoader(panel);
const editor = h("textarea", { class: "editor", "aria-label": "The module", spellcheck: "false" });
const [moduleCard, passesCard] = [createCard("Module"), createCard("Passes")];
const editNotice = h("p", { class: "row muted", role: "status", hidden: true });
/** Built once, so that its fields keep their values across steps and views. @type {HTMLFormElement | undefined} */
let form;
/** Each visited step's pass list, with the user's changes. @type {Map<number, PlannedPass[]>} */
const plansByStep = new Map();
/** The step that a new run starts from, with its module and pass list. */
let origin = { index: -1, text: "", plan: /** @type {PlannedPass[]} */ ([]) };
/** The step whose module was loaded into the editor, and the editor's value at that time. */
let editorBase = { index: -1, text: "" };
/** The last text that was submitted as a run. */
let submittedText = "";

const isEdited = () => editor.value !== editorBase.text;
confirmUnload(() => isEdited() && editor.value !== submittedText);

/** Return the index of the step whose snapshot the new run starts from. @param {Context} context */
const getOriginStep = ({ step }) => (route.has("after") ? step.index : Math.max(0, step.index - 1));

/** @param {Api.PassEntry} pass @returns {PlannedPass} */
const createPlannedPass = (pass) => ({ ...pass, options: { ...pass.options }, isEnabled: true });

/** @param {PlannedPass} pass */
function formatPass({ name, options }) {
  const assignments = Object.entries(options).map(([key, value]) => `${key}=${value}`);
  return assignments.length ? `${name}{${assignments.join(" ")}}` : name;
}

/** @param {PlannedPass} pass @param {string} key */
function createOptionField({ options }, key) {
  const value = options[key];
  const isFlag = typeof value === "boolean";
  const input = h(
    "input",
    isFlag ? { type: "checkbox", checked: value } : { type: typeof value === "number" ? "number" : "text", value },
  );
  input.onchange = () =>
    (options[key] = isFlag ? input.checked : typeof value === "number" ? Number(input.value) : input.value);
  return h("label", { class: "row option muted" }, isFlag ? [input, key] : [key, input]);
}

/**
 * Return the elements that edit `plan` in place.
 * @param {PlannedPass[]} plan
 * @param {Api.PassEntry[]} availablePasses
 */
function createPlanEditor(plan, availablePasses) {
  const list = h("ol", { class: "plan-editor" });
  /** @param {number} index @param {number} delta */
  function movePass(index, delta) {
    if (!plan[index + delta]) return;
    plan.splice(index + delta, 0, ...plan.splice(index, 1));
    renderPlan();
    list.children[index + delta].querySelectorAll("button")[delta < 0 ? 0 : 1].focus();
  }
  function renderPlan() {
    list.replaceChildren(
      ...plan.map((pass, index) =>
        h(
          "li",
          { class: "row wrap" },
          h(
            "label",
            { class: "row grow", title: pass.summary },
            h("input", {
              type: "checkbox",
              checked: pass.isEnabled,
              onchange: () => (pass.isEnabled = !pass.isEnabled),
            }),
            h("code", { class: "truncate" }, pass.name),
          ),
          createIconButton("up", `Move ${pass.name} up`, () => movePass(index, -1)),
          createIconButton("down", `Move ${pass.name} down`, () => movePass(index, 1)),
          Object.keys(pass.options).map((key) => createOptionField(pass, key)),
        ),
      ),
    );
  }
  const addPassSelect = h(
    "select",
    { "aria-label": "Add a pass" },
    h("option", {}, "Add a pass…"),
    availablePasses.map(({ name }) => h("option", {}, name)),
  );
  addPassSelect.onchange = () => {
    plan.push(createPlannedPass(availablePasses[addPassSelect.selectedIndex - 1]));
    addPassSelect.selectedIndex = 0;
    renderPlan();
  };
  renderPlan();
  return [list, addPassSelect];
}

/** Replace the editor's text by the module of `origin`. */
function loadOriginText() {
  const isTooLong = origin.text.length > MAX_EDITOR_CHARACTERS;
  editor.value = isTooLong ? "" : origin.text;
  editorBase = { index: origin.index, text: editor.value };
  editNotice.hidden = true;
  const message = "The module is too long to edit here, and runs unchanged. Download it from the text view to edit it.";
  moduleCard.replaceChildren(moduleCard.children[0], editNotice, isTooLong ? createEmptyState(message) : editor);
}

/**
 * Make step `index` the origin. Edited text stays in the editor until the user discards it.
 * @param {Api.Report} report
 * @param {number} index
 * @param {[string, Api.PassEntry[], Api.Catalog]} fetched
 */
function setOrigin({ kind }, index, [text, passes, catalog]) {
  const plan = plansByStep.get(index) ?? passes.slice(kind === "module" ? index : 0).map(createPlannedPass);
  plansByStep.set(index, plan);
  origin = { index, text, plan };
  passesCard.replaceChildren(passesCard.children[0], ...createPlanEditor(plan, catalog.passes));
  if (!isEdited()) return loadOriginText();
  editNotice.hidden = index === editorBase.index;
  editNotice.replaceChildren(
    h("span", { class: "grow" }, `This is your edit of step ${editorBase.index}, not the module of step ${index}.`),
    h("button", { type: "button", onclick: loadOriginText }, "Discard the edit"),
  );
}

/** @param {Api.Report} report */
function buildForm({ name, target, inputs }) {
  const errorContainer = h("div", { hidden: true });
  const runButton = h("button", { class: "primary" }, "Run and compare");
  const form = h("form", { class: "edit-form" }, moduleCard, passesCard);
  form.prepend(
    h(
      "div",
      { class: "row form-row" },
      createPlatformFields(target ?? ""),
      inputs === "given" &&
        h(
          "label",
          { class: "row" },
          h("input", { type: "checkbox", name: "same_inputs", checked: true }),
          "Same inputs",
        ),
      h("span", { class: "grow" }),
      runButton,
    ),
    errorContainer,
  );
  form.onsubmit = async (event) => {
    event.preventDefault();
    const fields = new FormData(form);
    const text = isEdited() ? editor.value : origin.text;
    fields.set("file", new File([text], `${name.replace(/, edited$/, "")}, edited`));
    // An empty field would select the default passes, so an empty list is sent as a space.
    fields.set(
      "passes",
      origin.plan
        .filter(({ isEnabled }) => isEnabled)
        .map(formatPass)
        .join(",") || " ",
    );
    fields.set("origin", `${RUN_ID}:${origin.index}`);
    runButton.disabled = true;
    try {
      const runs = await submitRuns("/runs", fields);
      submittedText = text;
      // Text with several modules gives several runs, which the home page lists.
      location.assign(runs.length === 1 ? `${ROOT}${runs[0].url}?view=compare` : `${ROOT}/?limit=${runs.length}`);
    } catch (error) {
      updateChildren(errorContainer, createErrorMessage(error));
      errorContainer.hidden = false;
    }
    runButton.disabled = false;
  };
  return form;
}

/** @type {import("../context.js").View} */
export const editView = {
  title: "Edit and run",
  isFullWidth: true,
  elements: [toolbar, panel],
  getJsonUrl: () => buildRunApiUrl("/plan"),
  update(context) {
    const [{ report, step }, start] = [context, getOriginStep(context)];
    const choices = { before: `Before ${step.pass}`, after: `After ${step.pass}` };
    updateChildren(
      toolbar,
      "A new run starts",
      step.index
        ? createSegmentedControl("Where to start", choices, start < step.index ? "before" : "after", (side) =>
            navigate({ after: side === "after" ? "1" : null }),
          )
        : " from the input.",
      report.kind !== "module" &&
        h("span", { class: "muted" }, `The new run uses Passlens's passes, not those of the ${report.kind}.`),
    );
    const showForm = () => {
      form ??= buildForm(report);
      if (form.parentNode !== panel) panel.replaceChildren(form);
    };
    if (start === origin.index) return load(Promise.resolve(), showForm);
    return load(
      Promise.all([
        sendRequest(buildStepApiUrl(start, "module")),
        fetchCached(buildRunApiUrl("/plan")),
        fetchCached(buildApiUrl("/passes")),
      ]),
      (fetched) => {
        setOrigin(report, start, fetched);
        showForm();
      },
    );
  },
};
