// The other files of a dump or a log, such as PTX, memory reports and diagnostics.

import { fetchCached } from "../../lib/api.js";
import { h, updateChildren } from "../../lib/dom.js";
import { highlightLine } from "../../lib/highlight.js";
import { createEmptyState, createLoader } from "../../lib/widgets.js";
import { buildRunApiUrl, navigate, route } from "../router.js";
import { PAGE_ROWS, VirtualList } from "../virtual-list.js";

const MAX_LINE_LENGTH = 3000;
const toolbar = h("div", { class: "toolbar row" });
const body = h("div", { class: "view" });
const load = createLoader(body);
const virtualList = new VirtualList("The file", (/** @type {[number, string]} */ [index, text]) =>
  h(
    "div",
    {},
    h(
      "div",
      { class: "line" },
      h("span", { class: "line-number" }, index + 1),
      h("span", { class: "code" }, highlightLine(text)),
    ),
  ),
);

/** @param {string} text */
function renderFile(text) {
  const lines = [
    ...text
      .trimEnd()
      .split("\n")
      .map((line) => line.slice(0, MAX_LINE_LENGTH))
      .entries(),
  ];
  const maxLineLength = lines.reduce((maxLength, [, line]) => Math.max(maxLength, line.length), 0);
  if (body.firstChild !== virtualList.element) body.replaceChildren(virtualList.element);
  virtualList.reset(lines.length, lines.length, `${maxLineLength + 12}ch`, async (offset) =>
    lines.slice(offset, offset + PAGE_ROWS),
  );
  return virtualList.scrollTo(0);
}

/** @type {import("../context.js").View} */
export const filesView = {
  title: "Files",
  isFullWidth: true,
  elements: [toolbar, body],
  getJsonUrl: () => buildRunApiUrl(),
  update({ report: { attachments } }) {
    const name = attachments.find((other) => other === route.get("file")) ?? attachments[0];
    if (name === undefined) return updateChildren(body, createEmptyState("This run has no other files."));
    const url = buildRunApiUrl("/file", { name });
    const options = attachments.map((other) => h("option", { selected: other === name }, other));
    updateChildren(
      toolbar,
      h("select", { "aria-label": "File", onchange: ({ target }) => navigate({ file: target.value }) }, options),
      h("span", { class: "grow" }),
      h("a", { href: url, download: name }, "Download"),
    );
    return load(fetchCached(url), renderFile);
  },
};
