// Charts, drawn with plotly.js. The library is large, so it is loaded lazily with the first chart.

import { ApiError, ROOT } from "./api.js";
import { h } from "./dom.js";

/** @typedef {(name: string) => string} ColorResolver Returns the color of the CSS custom property `name`. */
/** @typedef {{data: object[], x?: object, y?: object, layout?: object}} Figure */

/** @type {Promise<any> | undefined} */
let plotlyPromise;

function loadPlotly() {
  plotlyPromise ??= new Promise((resolve, reject) => {
    const onerror = () => {
      plotlyPromise = undefined;
      reject(new ApiError(0, ""));
    };
    const onload = () => resolve(Reflect.get(window, "Plotly"));
    document.head.append(h("script", { src: `${ROOT}/vendor/plotly.js`, onload, onerror }));
  });
  return plotlyPromise;
}

/** @type {ColorResolver} */
function getColor(name) {
  const probe = document.body.appendChild(h("i", { style: `color: var(--${name})` }));
  const color = getComputedStyle(probe).color;
  probe.remove();
  return color;
}

/** Escape `text`, because plotly.js interprets a subset of HTML in labels. @param {string} text */
export const escapeLabel = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

/**
 * Return a chart that is redrawn when its size or the theme changes.
 * @param {string} label
 * @param {(point: any) => void} onPointClick
 */
export function createChart(label, onPointClick = () => {}) {
  const element = h("div", { class: "chart", role: "img", "aria-label": label });
  /** @type {((getColor: ColorResolver) => Figure) | undefined} */
  let currentBuilder;
  let isListening = false;

  /** @param {typeof currentBuilder} buildFigure */
  async function draw(buildFigure = currentBuilder) {
    currentBuilder = buildFigure;
    const plotly = currentBuilder && (await loadPlotly());
    if (!currentBuilder || !element.clientWidth) return;
    const { data, x, y, layout } = currentBuilder(getColor);
    const axis = {
      gridcolor: getColor("border"),
      zerolinecolor: getColor("border"),
      automargin: true,
      fixedrange: true,
    };
    const baseLayout = {
      width: element.clientWidth,
      height: element.clientHeight,
      margin: { t: 6, r: 6, b: 6, l: 6 },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { family: getComputedStyle(element).fontFamily, size: 11, color: getColor("muted") },
      hoverlabel: {
        bgcolor: getColor("surface"),
        bordercolor: getColor("border-strong"),
        font: { color: getColor("text") },
      },
      showlegend: false,
      xaxis: { ...axis, ...x },
      yaxis: { ...axis, ...y },
    };
    const plot = await plotly.react(element, data, { ...baseLayout, ...layout }, { displayModeBar: false });
    if (!isListening) plot.on("plotly_click", (/** @type {any} */ { points }) => onPointClick(points[0]));
    isListening = true;
  }
  new ResizeObserver(() => draw()).observe(element);
  addEventListener("themechange", () => draw());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => draw());
  return { element, draw };
}
