// A virtualized list of fixed-height rows. It renders only the visible rows, and fetches their pages on demand.

import { h } from "../lib/dom.js";

const ROW_PIXELS = 20;
export const PAGE_ROWS = 400;
/** Browsers limit an element's height, so above this limit the scroll offset is scaled. */
const MAX_HEIGHT_PIXELS = 15_000_000;
const OVERSCAN_ROWS = 12;
const SCROLL_END_MILLISECONDS = 200;

/** @template Row */
export class VirtualList {
  #rows = h("div", { class: "virtual-rows" });
  #sizer = h("div", {}, this.#rows);
  #rowCount = 0;
  /** The rows by page index; null while the page is being fetched. @type {Map<number, Row[] | null>} */
  #pages = new Map();
  /** @type {Map<number, HTMLElement>} */
  #renderedRows = new Map();
  /** @type {(offset: number) => Promise<Row[]>} */
  #fetchPage = async () => [];
  #renderRow;
  #scrollEndTimer = 0;
  /** Called when no scroll has occurred for SCROLL_END_MILLISECONDS. */
  onScrollEnd = () => {};

  /** @param {string} label @param {(row: Row) => HTMLElement} renderRow */
  constructor(label, renderRow) {
    this.#renderRow = renderRow;
    this.element = h("div", { class: "virtual-list", tabindex: 0, role: "region", "aria-label": label }, this.#sizer);
    this.element.addEventListener("scroll", () => this.#renderVisibleRows(), { passive: true });
    new ResizeObserver(() => this.#renderVisibleRows()).observe(this.element);
  }

  /**
   * @param {number} rowCount
   * @param {number} lastLine The largest number in the gutter.
   * @param {string} width
   * @param {(offset: number) => Promise<Row[]>} fetchPage
   */
  reset(rowCount, lastLine, width, fetchPage) {
    this.element.style.setProperty("--gutter-width", `${String(lastLine).length + 2}ch`);
    [this.#rowCount, this.#fetchPage, this.#pages] = [rowCount, fetchPage, new Map()];
    this.#renderedRows.clear();
    Object.assign(this.#sizer.style, { height: `${Math.min(rowCount * ROW_PIXELS, MAX_HEIGHT_PIXELS)}px`, width });
  }

  get #scrollScale() {
    const [height, viewportHeight] = [this.#rowCount * ROW_PIXELS, this.element.clientHeight];
    return height > MAX_HEIGHT_PIXELS ? (height - viewportHeight) / (MAX_HEIGHT_PIXELS - viewportHeight) : 1;
  }

  /** The index of the first visible row. */
  get firstVisibleIndex() {
    return Math.round((this.element.scrollTop * this.#scrollScale) / ROW_PIXELS);
  }

  /** Scroll to row `index`, and resolve when the visible rows are rendered. @param {number} index */
  scrollTo(index) {
    this.element.scrollTop = (index * ROW_PIXELS) / this.#scrollScale;
    return this.#renderVisibleRows();
  }

  /** Scroll as the browser would for the navigation key `key` if the list had the focus. @param {string} key */
  scrollByKey(key) {
    const { clientHeight, scrollHeight } = this.element;
    const [line, page] = [2 * ROW_PIXELS, clientHeight - ROW_PIXELS].map((pixels) => pixels / this.#scrollScale);
    const top = {
      ArrowUp: -line,
      ArrowDown: line,
      PageUp: -page,
      PageDown: page,
      Home: -scrollHeight,
      End: scrollHeight,
    }[key];
    this.element.scrollBy({ top, left: { ArrowLeft: -2 * ROW_PIXELS, ArrowRight: 2 * ROW_PIXELS }[key] });
  }

  /** @param {number} index */
  getRow(index) {
    return this.#pages.get(Math.floor(index / PAGE_ROWS))?.[index % PAGE_ROWS];
  }

  /** Discard the rendered rows and render the visible ones again. */
  rerenderRows() {
    this.#renderedRows.clear();
    return this.#renderVisibleRows();
  }

  /** @param {number} page */
  async #loadPage(page) {
    const pages = this.#pages.set(page, null);
    try {
      pages.set(page, await this.#fetchPage(page * PAGE_ROWS));
      await this.#renderVisibleRows();
    } catch {
      // The page's rows stay blank, and the next scroll retries the request.
      pages.delete(page);
    }
  }

  /** @returns {Promise<unknown>} */
  #renderVisibleRows() {
    const { scrollTop, scrollLeft, clientHeight } = this.element;
    const first = Math.max(0, this.firstVisibleIndex - OVERSCAN_ROWS);
    const end = Math.min(this.#rowCount, this.firstVisibleIndex + Math.ceil(clientHeight / ROW_PIXELS) + OVERSCAN_ROWS);
    const [previousRows, elements] = [this.#renderedRows, /** @type {HTMLElement[]} */ ([])];
    this.#renderedRows = new Map();
    for (let index = first; index < end; index++) {
      const row = this.getRow(index);
      const element = previousRows.get(index) ?? (row && this.#renderRow(row));
      if (element) this.#renderedRows.set(index, element);
      elements.push(element ?? h("div"));
    }
    const retained = new Set(elements);
    for (const child of [...this.#rows.children]) if (!retained.has(/** @type {HTMLElement} */ (child))) child.remove();
    elements.forEach(
      (element, position) =>
        element.parentNode || this.#rows.insertBefore(element, this.#rows.children[position] ?? null),
    );
    this.#rows.style.translate = `0 ${scrollTop + first * ROW_PIXELS - scrollTop * this.#scrollScale}px`;
    this.#rows.style.setProperty("--scroll-left", `${scrollLeft}px`);
    clearTimeout(this.#scrollEndTimer);
    this.#scrollEndTimer = setTimeout(this.onScrollEnd, SCROLL_END_MILLISECONDS);
    const prefetchIndices = [first - PAGE_ROWS / 4, first, end, end + PAGE_ROWS / 4].filter(
      (index) => index >= 0 && index <= this.#rowCount,
    );
    const pages = new Set(prefetchIndices.map((index) => Math.floor(index / PAGE_ROWS)));
    return Promise.all([...pages].filter((page) => !this.#pages.has(page)).map((page) => this.#loadPage(page)));
  }
}
