// Turns the home page into a run's page. Loading a new document would take longer than parsing most modules.

import { fetchCached, ROOT } from "../lib/api.js";
import { getById } from "../lib/dom.js";

const controller = new AbortController();
const homePath = location.pathname;

/** The options for the home page's listeners on the window, which end when it is replaced. */
export const WHILE_AT_HOME = { signal: controller.signal };

/** Show the page `pagePath` of the new `run`. @param {Api.RunLink} run @param {string} pagePath */
export async function openRunPage(run, pagePath) {
  // The server lays out the input's graph while the page is built.
  if (pagePath) fetchCached(`${ROOT}/api${run.url}/preview`);
  controller.abort();
  history.pushState(null, "", ROOT + run.url + pagePath);
  for (const link of document.querySelectorAll("link[data-page]"))
    link.setAttribute("media", link.getAttribute("data-page") === "run" ? "all" : "not all");
  document.querySelector("link[rel=alternate]")?.remove();
  const template = /** @type {HTMLTemplateElement} */ (getById("run-page"));
  document.body.replaceChildren(document.body.children[0], template.content);
  scrollTo(0, 0);
  await import("../run/main.js");
}

// Both pages' history entries belong to one document, which shows only one of them until it is reloaded.
addEventListener("popstate", (event) => {
  if ((location.pathname === homePath) !== controller.signal.aborted) return;
  event.stopImmediatePropagation();
  location.reload();
});
