// The best kernel: how to use it, and what it is made of.

import { get } from "../../lib/api.js";
import { h, update } from "../../lib/dom.js";
import { code, schedule } from "../../parts/code.js";
import { empty, load } from "../../parts/states.js";
import { card } from "../../parts/widgets.js";
import { isLive } from "./facts.js";
import { nest } from "./inspector.js";

export function noKernel(job) {
  return empty("No kernel", isLive(job) ? "This fills in once the first has passed its checks." : "Tune longer to find one.");
}

/** Browsers keep their clipboard from pages that came over plain HTTP, and there the text is selected instead. */
function copyButton(region, text) {
  async function onclick({ currentTarget: button }) {
    getSelection().selectAllChildren(region.querySelector("code"));
    const isCopied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    button.textContent = isCopied ? "Copied" : "Selected; press Ctrl-C";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  }
  return h("button", { class: "button", onclick }, "Copy");
}

export function kernelCards(page) {
  const [usage, steps, loops] = [h("div", { class: "stack" }), h("div"), h("div")];
  const operator = card("Operator", "What is computed. Every candidate is checked against this.", code("Operator", page.job.source));
  const elements = [
    h(
      "div",
      { class: "columns even" },
      h("div", { class: "stack" }, card("Use it", "Download the kernel, and run this beside it. Put your own arrays in.", usage), operator),
      card("Best schedule", "How the loops are cut up, ordered and shared out. It changes the speed, not what is computed.", steps),
    ),
    card("Loop nest", "The loops that this schedule makes of the operator.", loops),
  ];

  async function show() {
    const { job, best, signal } = page;
    if (!best || !job.best) return [usage, steps, loops].forEach((region) => update(region, noKernel(job)));
    const links = [
      best.winner && h("a", { href: `#/kernels/${best.winner}` }, "History and evidence"),
      best.found_by && best.found_by !== job.id && h("a", { href: `#/jobs/${best.found_by}` }, "Found by another job"),
    ];
    update(usage, code("Snippet", best.snippet), h("div", { class: "row" }, copyButton(usage, best.snippet), links));
    update(steps, schedule("Best schedule", job.best.schedule));
    if (!loops.querySelector("pre")) update(loops);
    await load(loops, signal, () => get(`ui/jobs/${job.id}/nest`, signal), (answer) => update(loops, nest(answer)));
  }

  return { elements, show };
}
