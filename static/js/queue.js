// Refreshes the queue page periodically, by fetching its server-rendered HTML.

import { ApiError, sendRequest } from "./lib/api.js";
import { createErrorMessage } from "./lib/widgets.js";

const INTERVAL_MS = 2000;

/** Replace the page's content. During an outage, keep it and show an alert above it. */
async function refreshQueue() {
  const main = document.querySelector("main");
  if (document.hidden || !main) return;
  try {
    const text = await sendRequest(location.href);
    const updatedMain = new DOMParser().parseFromString(text, "text/html").querySelector("main");
    main.querySelector("[role=alert]")?.remove();
    // Replacing the content would lose keyboard focus.
    if (updatedMain && !main.contains(document.activeElement)) main.replaceWith(updatedMain);
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    if (!main.querySelector("[role=alert]")) main.prepend(createErrorMessage(error));
  }
}

setInterval(refreshQueue, INTERVAL_MS);
