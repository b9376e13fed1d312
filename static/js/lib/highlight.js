// Syntax highlighting for HLO, MLIR, CUDA and PTX.

import { h } from "./dom.js";

const TOKEN_PATTERNS = {
  comment: /\/\/.*|\/\*.*?\*\/|, metadata=\{.*?\}(?=,|$)|\bloc\(.*\)$/,
  operation: /(?<== )"?[a-z_]\w*\.[\w.]+"?|(?<=[\]})] )[a-z][\w-]*(?=\()|(?<=^\s*)[a-z_]\w*\.[\w.]+/,
  string: /"(?:[^"\\]|\\.)*"/,
  name: /[%@][\w.$-]+/,
  type: /\b(?:[sufc]\d\w*|bf16|pred|token)\[[^\]]*\]|\b(?:tensor|memref|vector)<[^>]*>|\b(?:[iuf]\d+|bf16|index|float|double|int|unsigned|bool|void)\b/,
  keyword: /\b(?:ROOT|ENTRY|HloModule|module|return|for|if|else|while|const|extern|__\w+__)\b/,
  number: /(?<![\w.])-?(?:0x[\da-fA-F]+|\d+\.?\d*(?:[eE][-+]?\d+)?)/,
};
const TOKEN_KINDS = Object.keys(TOKEN_PATTERNS);
const TOKEN = new RegExp(
  Object.values(TOKEN_PATTERNS)
    .map(({ source }) => `(${source})`)
    .join("|"),
  "g",
);

/** @param {string} text @param {[number, number][]} marks The spans to wrap in `<mark>`, in order. */
export function highlightLine(text, marks = []) {
  const kinds = new Array(text.length).fill("");
  for (const match of text.matchAll(TOKEN)) {
    const kind = TOKEN_KINDS[match.findLastIndex((group) => group !== undefined) - 1];
    kinds.fill(kind, match.index, match.index + match[0].length);
  }
  /** @param {number} start @param {number} end */
  function createTokenNodes(start, end) {
    const nodes = [];
    for (let from = start, to = start + 1; to <= end; to++) {
      if (to < end && kinds[to] === kinds[from]) continue;
      nodes.push(
        kinds[from] ? h("span", { class: `token-${kinds[from]}` }, text.slice(from, to)) : text.slice(from, to),
      );
      from = to;
    }
    return nodes;
  }
  const ends = [0, ...marks.map(([, end]) => end)];
  const marked = marks.flatMap(([start, end], index) => [
    ...createTokenNodes(ends[index], start),
    h("mark", {}, createTokenNodes(start, end)),
  ]);
  return [...marked, ...createTokenNodes(ends[marks.length], text.length)];
}

const MAX_HIGHLIGHTED_LINES = 2000;

/** @param {string} text @param {string} label */
export function createCodeListing(text, label) {
  const lines = text.split("\n");
  const content = lines.length > MAX_HIGHLIGHTED_LINES ? text : lines.map((line) => [...highlightLine(line), "\n"]);
  return h("pre", { class: "listing", tabindex: 0, role: "region", "aria-label": label }, content);
}
