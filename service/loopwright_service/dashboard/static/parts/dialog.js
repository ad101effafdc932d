// Dialogs. The browser keeps focus inside one, closes it on Escape, and puts focus back.

import { h } from "../lib/dom.js";
import { acting } from "./states.js";

/** Asks before `work` is done, and stays open if that fails. */
export function ask(root, { title, verb, work }, ...content) {
  const trouble = h("div");
  const onsubmit = acting(trouble, async () => {
    await work();
    dialog.close();
  });
  const buttons = h(
    "div",
    { class: "actions" },
    h("button", { class: "button", type: "button", onclick: () => dialog.close() }, "Not now"),
    h("button", { class: "button primary" }, verb),
  );
  const form = h("form", { class: "stack", onsubmit }, h("h2", {}, title), content, trouble, buttons);
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  root.append(dialog);
  dialog.showModal();
}
