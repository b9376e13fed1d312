// Formats numbers and text for display. Null formats as the empty string.

const countFormat = new Intl.NumberFormat("en-US");
const threeDigitFormat = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });

/** @param {number} number */
export const formatCount = (number) => countFormat.format(number);

/** @param {number} number @param {string} noun @param {string} pluralNoun */
export const formatPlural = (number, noun, pluralNoun = `${noun}s`) =>
  `${formatCount(number)} ${number === 1 ? noun : pluralNoun}`;

/** @param {number} number */
export const formatSigned = (number) => (number > 0 ? "+" : "−") + formatCount(Math.abs(number));

/** @param {number} baseUnit @param {number} base @param {string[]} units @returns {(value: number | null) => string} */
const createUnitFormatter = (baseUnit, base, units) => (value) => {
  if (value === null) return "";
  const power = Math.max(
    0,
    units.findLastIndex((_, index) => value >= baseUnit * base ** index),
  );
  return `${threeDigitFormat.format(value / baseUnit / base ** power)} ${units[power]}`.trim();
};
export const formatDuration = createUnitFormatter(1e-6, 1000, ["µs", "ms", "s"]);
export const formatBytes = createUnitFormatter(1, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
export const formatWithSiPrefix = createUnitFormatter(1, 1000, ["", "k", "M", "G", "T", "P"]);

/** @param {number | null} value */
export function formatFloat(value) {
  if (value === null) return "";
  const isFixedNotation = !value || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e6);
  return isFixedNotation ? String(Number(value.toPrecision(6))) : value.toExponential(3);
}

/** @param {number | null} value */
export const formatRelativeError = (value) => (value === null ? "" : value ? value.toExponential(1) : "0");

/** Capitalize and terminate `clause`. A leading identifier keeps its case. @param {string} clause */
export const formatSentence = (clause) =>
  clause.replace(/^[a-z](?=[a-z]*[ ,])/, (letter) => letter.toUpperCase()) + (/[.?!]$/.test(clause) ? "" : ".");

/** @param {string} time */
export const formatDateTime = (time) =>
  new Date(time).toLocaleString(undefined, { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });
