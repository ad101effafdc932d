// Server-sent events that resume after a break. `EventSource` cannot send a token, so this reads them from `fetch`.

import { ServiceError, request } from "./api.js";
import { pause } from "./timing.js";

const SILENCE_MILLISECONDS = 40_000; // The service sends something at least every 15 s.
const LONGEST_PAUSE_MILLISECONDS = 5000;
const BROKEN = "No connection to the service, so this page may be out of date. Trying again…";

function announce(text) {
  const banner = document.getElementById("connection");
  if (banner.textContent !== text) banner.textContent = text;
}

/**
 * Calls `onEvent(name, data)` until that returns true or `signal` is aborted. `onError` hears of each failure, and
 * following goes on if its cause may pass.
 */
export async function follow(path, signal, { lastId = "", onEvent, onError }) {
  signal.addEventListener("abort", () => announce(""));
  for (let failures = 0; !signal.aborted; await pause(Math.min(250 * 2 ** failures, LONGEST_PAUSE_MILLISECONDS))) {
    // A browser allows a site only six connections, so a tab that nobody sees gives its own back.
    if (document.hidden) await new Promise((wake) => addEventListener("visibilitychange", wake, { once: true }));
    const ending = new AbortController();
    const end = () => ending.abort();
    addEventListener("visibilitychange", end, { signal: ending.signal });
    let watchdog = setTimeout(end, SILENCE_MILLISECONDS);
    try {
      const headers = lastId ? { "Last-Event-ID": lastId } : {};
      const response = await request(path, { headers, signal: AbortSignal.any([signal, ending.signal]) });
      failures = 0;
      announce("");
      if (response.status === 204) return;
      for await (const { id, event, data } of events(response)) {
        clearTimeout(watchdog);
        watchdog = setTimeout(end, SILENCE_MILLISECONDS);
        lastId = id ?? lastId;
        if (signal.aborted || (data && onEvent(event, JSON.parse(data)) === true)) return;
      }
    } catch (error) {
      if (error.name === "AbortError") continue;
      if (!(error instanceof ServiceError)) throw error;
      onError(error);
      if (!error.mayPass) return;
      failures += 1;
      announce(BROKEN);
    } finally {
      clearTimeout(watchdog);
      end();
    }
  }
}

/** Each whole event's fields. One that a break cuts short is dropped, and comes again. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const blocks = (rest + value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      yield Object.fromEntries(block.split("\n").map((line) => line.match(/^([^:]*):? ?(.*)$/s).slice(1)));
    }
  }
}
