// Keyboard shortcuts, and the dialog that lists them.

import { showDialog } from "../lib/dialogs.js";
import { findClosest, h } from "../lib/dom.js";

/** @typedef {import("./context.js").Shortcut} Shortcut */

/** @type {Record<string, string>} */
const KEY_LABELS = {
  ArrowLeft: "←",
  ArrowRight: "→",
  ArrowUp: "↑",
  ArrowDown: "↓",
  Escape: "Esc",
  PageUp: "PgUp",
  PageDown: "PgDn",
};

/** @param {() => Shortcut[]} getShortcuts */
export function registerShortcuts(getShortcuts) {
  addEventListener("keydown", (event) => {
    const isTyping = findClosest(event, "input:not([type=checkbox]), textarea, select");
    if (isTyping || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog")) return;
    // In the sidebar and the pass list, the navigation keys scroll.
    if (/^(Arrow|Page|Home|End)/.test(event.key) && findClosest(event, ".sidebar, .pass-list")) return;
    const shortcut = getShortcuts().find(([keys]) => keys.includes(event.key));
    if (!shortcut) return;
    event.preventDefault();
    shortcut[2](event.key);
  });
}

/** @param {{title: string, shortcuts: Shortcut[]}[]} groups */
export function showHelp(groups) {
  /** @param {Shortcut} shortcut */
  const createRow = ([keys, label]) => {
    const displayedKeys = keys.length > 4 ? [keys[0], keys[keys.length - 1]] : keys;
    const keyElements = displayedKeys.map((key) => h("kbd", {}, KEY_LABELS[key] ?? key));
    return [
      h("dt", {}, displayedKeys === keys ? keyElements : [keyElements[0], "to", keyElements[1]]),
      h("dd", {}, label),
    ];
  };
  const sections = groups.map(({ title, shortcuts }) =>
    h(
      "section",
      {},
      h("h3", { class: "label" }, title),
      h("dl", { class: "definition-list" }, shortcuts.map(createRow)),
    ),
  );
  return showDialog("Keyboard shortcuts", h("div", { class: "columns" }, sections), undefined, "help");
}
