// Pans and zooms all panes in sync, and draws the minimap.

import { svg, updateChildren } from "../../lib/dom.js";

/** @typedef {{x: number, y: number, width: number, height: number}} Rectangle */

const [MIN_ZOOM, MIN_READABLE_ZOOM, MAX_FIT_ZOOM, MAX_ZOOM] = [0.05, 0.72, 1.1, 3];
const MARGIN = 18;
const DRAG_THRESHOLD_PIXELS = 4;

/** @param {Rectangle[]} areas */
function getBoundingBox(areas) {
  const [x, y] = [Math.min(...areas.map((area) => area.x)), Math.min(...areas.map((area) => area.y))];
  const deltaX = Math.max(...areas.map((area) => area.x + area.width));
  return { x, y, width: deltaX - x, height: Math.max(...areas.map((area) => area.y + area.height)) - y };
}

/**
 * Return the viewport center nearest to `requestedCenter` that shows the least area outside the graph.
 * @param {number} requestedCenter
 * @param {number} viewportSize
 * @param {number} graphSize
 */
const clampCenter = (requestedCenter, viewportSize, graphSize) =>
  viewportSize >= graphSize + 2 * MARGIN
    ? graphSize / 2
    : Math.min(Math.max(requestedCenter, viewportSize / 2 - MARGIN), graphSize - viewportSize / 2 + MARGIN);

export class Camera {
  /** The graph coordinates of each pane's center. */
  x = 0;
  y = 0;
  zoom = 1;
  /** @type {SVGSVGElement[]} */
  panes = [];
  /** @type {Rectangle} */
  #graphBounds = { x: 0, y: 0, width: 1, height: 1 };
  #minimapViewport = svg("rect", { class: "viewport" });
  minimap = svg("svg", { class: "minimap", "aria-hidden": "true" });

  constructor() {
    this.minimap.onpointerdown = this.minimap.onpointermove = (event) => {
      if (!event.buttons) return;
      ({ x: this.x, y: this.y } = new DOMPoint(event.x, event.y).matrixTransform(
        this.minimap.getScreenCTM()?.inverse(),
      ));
      this.updateViewBox();
    };
  }

  get #viewport() {
    const [width, height] = [
      (this.panes[0]?.clientWidth || 1) / this.zoom,
      (this.panes[0]?.clientHeight || 1) / this.zoom,
    ];
    return { x: this.x - width / 2, y: this.y - height / 2, width, height };
  }

  updateViewBox() {
    const viewport = this.#viewport;
    for (const pane of this.panes) pane.setAttribute("viewBox", Object.values(viewport).join(" "));
    for (const [name, value] of Object.entries(viewport)) this.#minimapViewport.setAttribute(name, String(value));
    this.minimap.style.visibility = this.isVisible(this.#graphBounds) ? "hidden" : "";
  }

  /** @param {Api.Graph} graph @param {SVGSVGElement[]} panes */
  attachGraph({ width, height, nodes }, panes) {
    this.#graphBounds = { x: 0, y: 0, width, height };
    this.panes = panes;
    this.minimap.setAttribute("viewBox", `${-MARGIN} ${-MARGIN} ${width + 2 * MARGIN} ${height + 2 * MARGIN}`);
    const boxes = nodes.map(({ x, y, width, height, status }) => svg("rect", { class: status, x, y, width, height }));
    this.minimap.replaceChildren();
    updateChildren(this.minimap, boxes, this.#minimapViewport);
    for (const pane of panes) this.#addPointerListeners(pane);
  }

  /** @param {SVGSVGElement} pane */
  #addPointerListeners(pane) {
    let start = { x: 0, y: 0 };
    pane.onpointerdown = ({ x, y }) => (start = { x, y });
    pane.onpointermove = ({ buttons, pointerId, x, y }) => {
      const isDragging =
        pane.hasPointerCapture(pointerId) || Math.hypot(x - start.x, y - start.y) > DRAG_THRESHOLD_PIXELS;
      if (buttons !== 1 || !isDragging) return;
      // Pointer capture also prevents the drag from ending in a click on a node.
      pane.setPointerCapture(pointerId);
      this.panBy(start.x - x, start.y - y);
      start = { x, y };
    };
    pane.addEventListener(
      "wheel",
      (event) => {
        event.preventDefault();
        const { left, top, width, height } = pane.getBoundingClientRect();
        const speed = event.deltaMode ? 0.05 : event.ctrlKey ? 0.01 : 0.002;
        this.zoomBy(Math.exp(-event.deltaY * speed), event.x - left - width / 2, event.y - top - height / 2);
      },
      { passive: false },
    );
  }

  /** Move the viewport by an offset in screen pixels. @param {number} deltaX @param {number} deltaY */
  panBy(deltaX, deltaY) {
    this.x += deltaX / this.zoom;
    this.y += deltaY / this.zoom;
    this.updateViewBox();
  }

  /** Multiply the zoom by `factor`, around the point at a pixel offset from the center. @param {number} factor */
  zoomBy(factor, deltaX = 0, deltaY = 0) {
    this.panBy(deltaX, deltaY);
    this.zoom = Math.min(Math.max(this.zoom * factor, MIN_ZOOM), MAX_ZOOM);
    this.panBy(-deltaX, -deltaY);
  }

  /** @param {Rectangle} area */
  #getFitZoom({ width, height }) {
    const viewport = this.#viewport;
    return Math.min(
      MAX_FIT_ZOOM,
      this.zoom * Math.min(viewport.width / (width + 2 * MARGIN), viewport.height / (height + 2 * MARGIN)),
    );
  }

  /** @param {Rectangle} area */
  #centerOn({ x, y, width, height }) {
    const viewport = this.#viewport;
    this.x = clampCenter(x + width / 2, viewport.width, this.#graphBounds.width);
    this.y = clampCenter(y + height / 2, viewport.height, this.#graphBounds.height);
    this.updateViewBox();
  }

  fitGraph() {
    this.zoom = Math.max(this.#getFitZoom(this.#graphBounds), MIN_ZOOM);
    this.#centerOn(this.#graphBounds);
  }

  /**
   * Center on `areas` at a readable zoom, or on the first of them if they do not all fit.
   * @param {Rectangle[]} areas
   */
  focusAreas(areas) {
    this.zoom = Math.max(this.#getFitZoom(this.#graphBounds), MIN_READABLE_ZOOM);
    const bounds = areas.length ? getBoundingBox(areas) : this.#graphBounds;
    this.#centerOn(bounds);
    if (areas.length && !this.isVisible(bounds)) this.#centerOn(areas[0]);
  }

  /** @param {Rectangle} area */
  isVisible({ x, y, width, height }) {
    const viewport = this.#viewport;
    return (
      x >= viewport.x &&
      y >= viewport.y &&
      x + width <= viewport.x + viewport.width &&
      y + height <= viewport.y + viewport.height
    );
  }

  /** @param {Rectangle} area */
  revealArea(area) {
    if (!this.isVisible(area)) this.#centerOn(area);
  }

  /**
   * Pan after a new layout, so that `newArea` has the screen position that `oldArea` had.
   * @param {Rectangle} oldArea
   * @param {Rectangle} newArea
   */
  keepScreenPosition(oldArea, newArea) {
    this.x += newArea.x + newArea.width / 2 - oldArea.x - oldArea.width / 2;
    this.y += newArea.y + newArea.height / 2 - oldArea.y - oldArea.height / 2;
    this.updateViewBox();
  }
}
