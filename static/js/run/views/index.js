// The views of a run, by their `view` query parameter.

import { compareView } from "./compare.js";
import { editView } from "./edit.js";
import { filesView } from "./files.js";
import { graphView } from "./graph.js";
import { kernelsView } from "./kernels.js";
import { overviewView } from "./overview.js";
import { precisionView } from "./precision.js";
import { textView } from "./text.js";
import { timingsView } from "./timings.js";
import { valuesView } from "./values.js";

/** @type {Record<string, import("../context.js").View>} */
export const VIEWS = {
  overview: overviewView,
  graph: graphView,
  text: textView,
  values: valuesView,
  precision: precisionView,
  kernels: kernelsView,
  timings: timingsView,
  files: filesView,
  edit: editView,
  compare: compareView,
};
/** The views that have a tab. The others have a button in the header. */
export const TABS = ["overview", "graph", "text", "values", "kernels", "timings", "files", "precision"];
