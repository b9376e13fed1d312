// The HTTP API client.

export const ROOT = document.documentElement.dataset.root ?? "";
const MAX_CACHE_ENTRIES = 200;
const UNREACHABLE_MESSAGE = "the server does not respond; is `passlens serve` still running?";

/** @typedef {Record<string, string | number | boolean | string[] | null | undefined>} Query */

export class ApiError extends Error {
  /** @param {number} status The HTTP status, or 0 if there was no response. @param {string} body */
  constructor(status, body) {
    /** @type {{message: string, file?: string, line?: number, column?: number, excerpt?: string}} */
    const problem = (body.startsWith('{"error"') && JSON.parse(body).error) || {
      message: status ? `the server responded with status ${status}` : UNREACHABLE_MESSAGE,
    };
    super(problem.message);
    this.status = status;
    this.problem = problem;
  }
}

/**
 * Set the keys of `query` in `params`, delete those that are null, and return the resulting query string.
 * @param {URLSearchParams} params
 * @param {Query} query
 */
export function updateQueryString(params, query) {
  for (const [key, value] of Object.entries(query)) {
    params.delete(key);
    for (const item of [value ?? []].flat()) params.append(key, String(item));
  }
  params.sort();
  return params.size ? `?${params}` : "";
}

/** Return the URL of the API route `path` with the parameters `query`. @param {string} path @param {Query} query */
export const buildApiUrl = (path, query = {}) => `${ROOT}/api${path}${updateQueryString(new URLSearchParams(), query)}`;

/**
 * Return the response body, parsed if it is JSON. Throw an ApiError on failure.
 * @param {string} url
 * @param {string} method
 * @param {object} [json]
 */
export async function sendRequest(url, method = "GET", json) {
  const body = json && { body: JSON.stringify(json), headers: { "Content-Type": "application/json" } };
  const response = await fetch(url, { method, ...body }).catch(() => {
    throw new ApiError(0, "");
  });
  const text = await response.text();
  if (!response.ok) throw new ApiError(response.status, text);
  return text && response.headers.get("Content-Type")?.includes("json") ? JSON.parse(text) : text;
}

/** @type {Map<string, Promise<any>>} */
const responseCache = new Map();

/**
 * Return the response for `url` from an LRU cache that is keyed by `version` and `url`.
 * @param {string} url
 * @param {unknown} version
 */
export function fetchCached(url, version = "") {
  const key = `${version} ${url}`;
  const response = responseCache.get(key) ?? sendRequest(url);
  response.catch(() => responseCache.delete(key));
  responseCache.delete(key);
  responseCache.set(key, response);
  if (responseCache.size > MAX_CACHE_ENTRIES) responseCache.delete([...responseCache.keys()][0]);
  return response;
}

/**
 * Post `form` to `path` and return the new runs. This uses XMLHttpRequest, because `fetch` reports no upload progress.
 * @param {string} path
 * @param {FormData} form
 * @param {(fraction: number) => void} onProgress
 * @returns {Promise<Api.RunLink[]>}
 */
export function submitRuns(path, form, onProgress = () => {}) {
  return new Promise((resolve, reject) => {
    const xhr = new XMLHttpRequest();
    xhr.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
    xhr.onloadend = () => {
      if (xhr.status !== 201 && xhr.status !== 202) return reject(new ApiError(xhr.status, xhr.responseText));
      const response = JSON.parse(xhr.responseText);
      resolve(response.runs ?? [response]);
    };
    xhr.open("POST", buildApiUrl(path));
    xhr.send(form);
  });
}

/** Return whether the run is queued or running. @param {Api.RunSummary} run */
export const isActive = ({ status }) => status === "queued" || status === "running";
