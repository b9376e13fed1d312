// The upload form and the example buttons.

import { ApiError, buildApiUrl, ROOT, submitRuns } from "../lib/api.js";
import { findClosest, getById, getInputById, h, updateChildren } from "../lib/dom.js";
import { formatBytes, formatCount } from "../lib/format.js";
import { createPlatformFields } from "../lib/platform-fields.js";
import { confirmUnload } from "../lib/unload-guard.js";
import { createErrorMessage, createIconButton } from "../lib/widgets.js";
import { createTarArchive, readDroppedFiles } from "./directories.js";
import { openRunPage, WHILE_AT_HOME } from "./run-page.js";

/** Matches the files of an XLA dump. */
const DUMP_FILE = /^(\d+\.)?module_\d+\.(?!(hlo|mlir|passlens|zip|tgz|tar(\.\w+)?)$)/;
const EXPORT_FILE = /\.passlens$/;
const form = /** @type {HTMLFormElement} */ (getById("upload"));
const [textInput, traceButton, errorContainer, progressBar] = [
  getInputById("text"),
  getInputById("trace"),
  getById("upload-error"),
  getById("progress"),
];
/** The files to upload, each with its form field name. @type {Map<File, string>} */
const stagedFiles = new Map();
/** Called when an upload creates several runs; a single run is opened instead. @type {(runCount: number) => void} */
let onMultipleRuns;

const hasUnsentText = () => Boolean(textInput.value.trim());

/**
 * Listen on the window for as long as it shows the home page.
 * @template {keyof WindowEventMap} K @param {K} type @param {(event: WindowEventMap[K]) => unknown} listener
 */
const addHomeListener = (type, listener) => window.addEventListener(type, listener, WHILE_AT_HOME);

/** @param {File} file */
function createRoleSelect(file) {
  const roles = Object.entries({ inputs: "Inputs", observed: "Observed outputs" });
  const options = roles.map(([value, label]) =>
    h("option", { value, selected: stagedFiles.get(file) === value }, label),
  );
  const select = h("select", { "aria-label": `Role of ${file.name}` }, options);
  select.onchange = () => stagedFiles.set(file, select.value);
  return select;
}

function renderStagedFiles() {
  const rows = [...stagedFiles].map(([file, role]) =>
    h(
      "li",
      { class: "row" },
      h("code", { class: "truncate" }, file.name),
      h("span", { class: "muted grow" }, formatBytes(file.size)),
      role !== "file" && createRoleSelect(file),
      createIconButton("close", `Remove ${file.name}`, () => stagedFiles.delete(file) && renderStagedFiles()),
    ),
  );
  getById("staged").replaceChildren(...rows);
  getById("staged").hidden = !rows.length;
}

/** Return whether `file` is unchanged on disk; a browser cannot read it otherwise. @param {File} file */
const isReadable = (file) =>
  file
    .slice(0, 1)
    .arrayBuffer()
    .then(
      () => true,
      () => false,
    );

/** Add `files` to the list of files to upload. Loose dump files become one archive. @param {File[]} files */
async function stageFiles(files) {
  // Files may share a name, so a new file replaces a staged one only if the staged one was overwritten on disk.
  for (const stagedFile of stagedFiles.keys())
    if (files.some(({ name }) => name === stagedFile.name) && !(await isReadable(stagedFile)))
      stagedFiles.delete(stagedFile);
  // The arrays that `record` captured belong to their module's dump.
  const arrays = new Set(files.filter(({ name }) => /(?<!\.execution_\d+\.(in|out)puts)\.npz$/i.test(name)));
  const dumpFiles = files.filter((file) => DUMP_FILE.test(file.name) && !arrays.has(file));
  const packed = new Set(dumpFiles.length > 1 ? dumpFiles : []);
  /** @type {[string, File][]} */
  const members = [...packed].map((file) => [file.name, file]);
  if (new Set(members.map(([name]) => name)).size < members.length)
    return showErrorMessage("Several of these dump files have the same name. Add each dump separately.");
  if (members.length) stagedFiles.set(createTarArchive(`${formatCount(members.length)} files`, members), "file");
  for (const file of files) if (!packed.has(file) && !arrays.has(file)) stagedFiles.set(file, "file");
  for (const file of arrays) stagedFiles.set(file, /observed|output|result/i.test(file.name) ? "observed" : "inputs");
  errorContainer.hidden = true;
  renderStagedFiles();
  traceButton.focus();
}

/** @param {HTMLElement} errorElement */
function showError(errorElement) {
  updateChildren(errorContainer, errorElement);
  errorContainer.hidden = false;
  errorContainer.scrollIntoView({ block: "nearest" });
}

/** @param {string} message */
const showErrorMessage = (message) => showError(h("div", { class: "error-message", role: "alert" }, message));

/** @param {boolean} isVisible */
function setTextVisible(isVisible) {
  textInput.hidden = !isVisible;
  getById("show-text").ariaPressed = String(isVisible);
  textInput.focus();
}

/**
 * @param {FormData} fields
 * @param {string} pagePath The path, relative to the run's URL, that opens if there is a single run.
 * @param {() => void} onAccepted Called once the server has stored the runs.
 */
async function startRuns(fields, pagePath = "", onAccepted = () => {}) {
  if (traceButton.disabled) return;
  traceButton.disabled = errorContainer.hidden = true;
  progressBar.hidden = false;
  try {
    // Without a value the bar is indeterminate, while the server parses the upload.
    const runs = await submitRuns("/runs", fields, (fraction) =>
      fraction < 1 ? progressBar.setAttribute("value", `${fraction}`) : progressBar.removeAttribute("value"),
    );
    onAccepted();
    if (runs.length > 1) onMultipleRuns(runs.length);
    // Only a real navigation asks before it discards text.
    else if (hasUnsentText()) location.assign(ROOT + runs[0].url + pagePath);
    else await openRunPage(runs[0], pagePath);
  } catch (error) {
    showError(createErrorMessage(error));
  } finally {
    traceButton.disabled = false;
    progressBar.hidden = true;
  }
}

function submitForm() {
  const fields = new FormData(form);
  const sentText = !textInput.hidden && textInput.value.trim() ? textInput.value : null;
  const sentFiles = [...stagedFiles.keys()];
  if (sentText) fields.append("file", new File([sentText], "pasted"));
  for (const [file, role] of stagedFiles) fields.append(role, file);
  /** Remove what was sent from the form, and keep what was typed or added during the upload. */
  function clearSent() {
    for (const file of sentFiles) stagedFiles.delete(file);
    renderStagedFiles();
    if (textInput.value !== sentText) return;
    textInput.value = "";
    setTextVisible(false);
  }
  const hasDuplicateRole = ["inputs", "observed"].some((role) => fields.getAll(role).length > 1);
  // Checking a user's module can take long, whereas the graph of step 0 is available immediately.
  const pagePath = sentFiles.some(({ name }) => EXPORT_FILE.test(name)) ? "" : "/steps/0";
  if (fields.has("file") && !hasDuplicateRole) return startRuns(fields, pagePath, clearSent);
  const message = hasDuplicateRole
    ? "Upload at most one inputs file and one observed outputs file."
    : "Choose a file or paste a module first.";
  return showErrorMessage(message);
}

/** @param {DOMStringMap} example */
async function startExample({ example = "", passes = "", target = "" }) {
  const response = await fetch(buildApiUrl(`/examples/${example}`)).catch(() => null);
  if (!response?.ok) return showError(createErrorMessage(new ApiError(response?.status ?? 0, "")));
  const fields = new FormData(form);
  fields.set("file", await response.blob(), example.replace(/^\d+-/, ""));
  fields.set("passes", passes);
  if (!fields.get("target")) fields.set("target", target);
  return startRuns(fields);
}

function registerDropAndPasteHandlers() {
  /** @param {DragEvent} event */
  const containsFiles = (event) => Boolean(event.dataTransfer?.types.includes("Files"));
  addHomeListener("dragover", (event) => {
    if (form.classList.toggle("dragging", containsFiles(event))) event.preventDefault();
  });
  addHomeListener("dragleave", () => form.classList.remove("dragging"));
  addHomeListener("drop", (event) => {
    form.classList.remove("dragging");
    if (!event.dataTransfer || !containsFiles(event)) return;
    event.preventDefault();
    readDroppedFiles(event.dataTransfer).then(stageFiles, (error) =>
      showErrorMessage(`The dropped files cannot be read: ${error.message}`),
    );
  });
  addHomeListener("paste", (event) => {
    const pasted = event.clipboardData?.getData("text");
    if (!pasted || findClosest(event, "input, textarea")) return;
    event.preventDefault();
    if (textInput.value.trim()) stageFiles([new File([pasted], "pasted")]);
    else textInput.value = pasted;
    setTextVisible(true);
  });
}

/**
 * Register the form's handlers. `listRuns` is called when an upload creates several runs.
 * @param {typeof onMultipleRuns} listRuns
 */
export function setUpUpload(listRuns) {
  onMultipleRuns = listRuns;
  updateChildren(getById("platform"), createPlatformFields());
  for (const kind of ["files", "directory"]) {
    const input = getInputById(kind);
    getById(`choose-${kind}`).onclick = () => input.click();
    input.onchange = () => {
      const files = [...(input.files ?? [])];
      const directoryName = files[0]?.webkitRelativePath.split("/")[0];
      stageFiles(
        directoryName
          ? [
              createTarArchive(
                directoryName,
                files.map((file) => [file.webkitRelativePath, file]),
              ),
            ]
          : files,
      );
      input.value = "";
    };
  }
  getById("show-text").onclick = () => setTextVisible(Boolean(textInput.hidden));
  form.onsubmit = (event) => {
    event.preventDefault();
    submitForm();
  };
  addHomeListener("click", (event) => {
    const example = findClosest(event, "[data-example]");
    if (example) startExample(example.dataset);
  });
  registerDropAndPasteHandlers();
  confirmUnload(hasUnsentText);
}
