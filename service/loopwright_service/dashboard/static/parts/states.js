// What stands in for content: while it loads, when there is none, and when it cannot be had.

import { ServiceError } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { sentence } from "../lib/format.js";
import { pause } from "../lib/timing.js";

const RETRY_MILLISECONDS = 2000;

/** Text in which `backticks` mark code. */
export function prose(text) {
  return text.split(/`([^`]+)`/).map((part, place) => (place % 2 ? h("code", {}, part) : part));
}

export function loading() {
  const advice = h("span", { class: "late" }, " This is taking long; if nothing comes, reload the page.");
  return h("p", { class: "state loading", role: "status" }, "Loading…", advice);
}

/** `action` is a link's address and its text. */
export function empty(title, advice, action) {
  const link = action && h("a", { class: "button", href: action[0] }, action[1]);
  return h("div", { class: "state" }, h("strong", {}, title), h("p", {}, prose(advice)), link);
}

export function failed(error) {
  const isFinal = [404, 422].includes(error.status);
  return h(
    "div",
    { class: "state failed", role: "alert" },
    h("strong", {}, error.status === 404 ? "Not found" : "This could not be loaded"),
    h("p", {}, prose(sentence(error.message.replace(/; GET .*/, ""))), error.mayPass && " This page keeps trying."),
    isFinal && h("a", { class: "button", href: "#/jobs" }, "Back to the jobs"),
    !isFinal && !error.mayPass && h("button", { class: "button", onclick: () => location.reload() }, "Reload"),
  );
}

export function notice(tone, ...content) {
  return h("p", { class: `notice ${tone}`, role: tone === "bad" ? "alert" : null }, content);
}

/** Gives `fetch`'s answer to `show`, however long the service is away. What `region` holds stays meanwhile. */
export async function load(region, signal, fetch, show) {
  if (!region.hasChildNodes()) update(region, loading());
  while (!signal.aborted) {
    try {
      const answer = await fetch();
      return signal.aborted || show(answer);
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof ServiceError)) throw error;
      if (!error.mayPass || region.querySelector(".loading")) update(region, failed(error));
      if (!error.mayPass) return;
      await pause(RETRY_MILLISECONDS);
    }
  }
}

const pressed = new WeakSet();

/** A handler that does `work` once at a time, and says in `region` why it failed. */
export function acting(region, work) {
  return async (event) => {
    event.preventDefault();
    const control = event.currentTarget;
    if (pressed.has(control)) return;
    pressed.add(control);
    update(region);
    try {
      await work();
    } catch (error) {
      if (error.name === "AbortError") return;
      if (!(error instanceof ServiceError)) throw error;
      update(region, notice("bad", prose(sentence(error.message))));
      region.scrollIntoView({ block: "nearest" });
    } finally {
      pressed.delete(control);
    }
  };
}
