// Requests to the service. Paths are relative to the page, and the token travels only in a header.

import { session } from "./session.js";

const UNREACHABLE = "The service does not answer. Check that `loopwright serve` is running, and your connection to it.";

export class ServiceError extends Error {
  /** The status is 0 if there was no answer. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get mayPass() {
    return [0, 502, 503, 504].includes(this.status);
  }
}

function unreachable(error) {
  throw error.name === "AbortError" ? error : new ServiceError(0, UNREACHABLE);
}

/** With a `token` of its own, a refusal is only the caller's business. */
export async function request(path, { token, headers, ...options } = {}) {
  const secret = token ?? session.token;
  const response = await fetch(path, {
    ...options,
    headers: { ...headers, ...(secret && { Authorization: `Bearer ${secret}` }) },
  }).catch(unreachable);
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({})); // A proxy's own errors are not ours.
  if (response.status === 401 && !token && secret === session.token) dispatchEvent(new Event("unauthorized"));
  throw new ServiceError(response.status, problem.detail ?? `${UNREACHABLE} (HTTP ${response.status})`);
}

export async function get(path, signal) {
  return (await request(path, { signal })).json().catch(unreachable);
}

export async function post(path, body, signal) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  return (await request(path, { ...options, signal })).json().catch(unreachable);
}

/** A plain link could not carry the token. */
export async function download(artifact, name) {
  const url = URL.createObjectURL(await (await request(`v1/artifacts/${artifact}`)).blob());
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
