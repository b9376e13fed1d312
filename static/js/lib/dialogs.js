// Modal dialogs, and the run actions that all pages share.

import { buildApiUrl, sendRequest } from "./api.js";
import { h, updateChildren } from "./dom.js";
import { createErrorMessage } from "./widgets.js";

/**
 * Show a modal dialog and resolve when it closes. If `action` fails, the dialog stays open and shows the error.
 * @param {string} title
 * @param {import("./dom.js").Child} body
 * @param {[string, () => Promise<unknown>]} [action]
 */
export function showDialog(title, body, action, className = "") {
  const errorContainer = h("div");
  /** @param {SubmitEvent} event */
  async function onsubmit(event) {
    event.preventDefault();
    await action?.[1]().then(
      () => dialog.close(),
      (error) => updateChildren(errorContainer, createErrorMessage(error)),
    );
  }
  const footer = h(
    "footer",
    { class: "row" },
    h("button", { type: "button", onclick: () => dialog.close() }, action ? "Cancel" : "Close"),
    action && h("button", { class: "primary" }, action[0]),
  );
  /** @type {HTMLDialogElement} */
  const dialog = h(
    "dialog",
    { class: className, "aria-label": title },
    h("form", { class: "stack", onsubmit }, h("h2", {}, title), body, errorContainer, footer),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.remove())));
}

/** @param {Api.RunSummary} run */
export function renameRun({ id, name }) {
  const input = h("input", {
    value: name,
    required: true,
    pattern: ".*\\S.*",
    title: "A name that is not blank",
    maxlength: 200,
    "aria-label": "Name",
  });
  const closed = showDialog("Rename the run", input, [
    "Rename",
    () => sendRequest(buildApiUrl(`/runs/${id}`), "PATCH", { name: input.value }),
  ]);
  input.select();
  return closed;
}

/** @param {Api.RunSummary} run */
export function deleteRun({ id, name }) {
  const warning = h("p", {}, h("strong", {}, name), " and all its snapshots will be deleted permanently.");
  return showDialog("Delete this run?", warning, ["Delete", () => sendRequest(buildApiUrl(`/runs/${id}`), "DELETE")]);
}

/** Cancel the run. Errors are ignored, because the next poll reports a deleted run. @param {Api.RunSummary} run */
export const cancelRun = ({ id }) => sendRequest(buildApiUrl(`/runs/${id}/cancel`), "POST").catch(() => {});
