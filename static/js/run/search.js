// Finds instructions in the current step by a regular expression.

import { fetchCached } from "../lib/api.js";
import { getById, getInputById, h, updateChildren } from "../lib/dom.js";
import { formatCount, formatPlural } from "../lib/format.js";
import { createLoader, STATUS_SYMBOLS } from "../lib/widgets.js";
import { buildStepApiUrl } from "./router.js";

const [input, popup] = [getInputById("search"), getById("matches")];
const load = createLoader(popup);
/** @type {Api.Matches} */
let results = { total: 0, matches: [], problem: null };
let activeIndex = 0;

/** @param {() => number} getCurrentStep @param {(name: string) => void} onSelect */
export function setUpSearch(getCurrentStep, onSelect) {
  let pending = Promise.resolve();

  /** @param {boolean} isOpen */
  function setOpen(isOpen) {
    popup.hidden = !isOpen;
    input.ariaExpanded = String(isOpen);
  }

  /** @param {string} name */
  function selectMatch(name) {
    input.blur();
    onSelect(name);
  }

  function renderResults() {
    const { total, matches, problem } = results;
    const options = matches.map(({ name, type, status }, index) =>
      h(
        "li",
        {
          id: `option-${index}`,
          class: `instruction-ref row ${status}`,
          role: "option",
          "aria-selected": String(index === activeIndex),
          onclick: () => selectMatch(name),
        },
        status in STATUS_SYMBOLS && h("span", { class: "status-symbol" }, STATUS_SYMBOLS[status]),
        h("code", { class: "truncate" }, name),
        h("code", { class: "muted truncate" }, type),
      ),
    );
    const summary =
      total > matches.length
        ? `The first ${matches.length} of ${formatCount(total)} matches`
        : formatPlural(total, "match", "matches");
    updateChildren(
      popup,
      h("ul", { id: "options", role: "listbox", "aria-label": "Matches", hidden: !total }, options),
      h("p", { class: "muted", role: "status" }, problem ?? `${summary} in names, operations, types, scopes or text.`),
    );
    if (total) input.setAttribute("aria-activedescendant", `option-${activeIndex}`);
    else input.removeAttribute("aria-activedescendant");
  }

  input.oninput = input.onfocus = () => {
    setOpen(input.value !== "");
    if (!input.value) return;
    pending = load(fetchCached(buildStepApiUrl(getCurrentStep(), "search", { q: input.value })), (matches) => {
      [results, activeIndex] = [matches, 0];
      renderResults();
    });
  };
  input.onblur = () => setOpen(false);
  popup.onmousedown = (event) => event.preventDefault();
  input.onkeydown = async (event) => {
    const indexDelta = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!indexDelta && event.key !== "Enter" && event.key !== "Escape") return;
    event.preventDefault();
    if (event.key === "Escape") return input.blur();
    await pending;
    if (!results.total || popup.hidden) return;
    if (!indexDelta) return selectMatch(results.matches[activeIndex].name);
    activeIndex = (activeIndex + indexDelta + results.matches.length) % results.matches.length;
    renderResults();
  };
}
