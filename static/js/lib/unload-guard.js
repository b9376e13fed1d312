// Protects typed text when the user leaves the page.

/**
 * Make the browser ask before unloading the page while `hasUnsavedText` returns true.
 * @param {() => boolean} hasUnsavedText
 */
export function confirmUnload(hasUnsavedText) {
  addEventListener("beforeunload", (event) => {
    if (hasUnsavedText()) event.preventDefault();
  });
}
