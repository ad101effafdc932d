// The best kernel: how to use it, and what it is made of.

import { get } from "../../lib/api.js";
import { h, update } from "../../lib/dom.js";
import { code, schedule } from "../../parts/code.js";
import { load, notice } from "../../parts/states.js";
import { card } from "../../parts/widgets.js";
import { nest } from "./inspector.js";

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

export function kernelCards({ job, signal }) {
  const [usage, steps, loops] = [h("div", { class: "stack" }), h("div"), h("div")];
  const element = h(
    "div",
    { class: "stack", hidden: true },
    h(
      "div",
      { class: "columns even stretched" },
      card("Best schedule", "How the loops are cut up, ordered and shared out. It changes only the speed.", steps),
      card("Use it", "Download the kernel, and run this beside it. Put your own arrays in.", usage),
    ),
    card("Loop nest", "The loops that this schedule makes of the operator.", loops),
  );
  let artifact, loading;

  function show(best) {
    element.hidden = !best;
    if (!best || best.artifact === artifact) return;
    artifact = best.artifact;
    const links = [
      best.winner && h("a", { href: `#/kernels/${best.winner}` }, "History and evidence"),
      best.found_by && best.found_by !== job.id && h("a", { href: `#/jobs/${best.found_by}` }, "Found by another job"),
    ];
    update(
      usage,
      code("Snippet", best.snippet),
      h("div", { class: "row" }, copyButton(usage, best.snippet), links),
      best.is_replaced && notice("plain", "Clients are now served another kernel for these sizes. The history has it."),
    );
    update(steps, schedule("Best schedule", best.schedule));
    loading?.abort();
    loading = new AbortController();
    const until = AbortSignal.any([signal, loading.signal]);
    load(loops, until, () => get(`ui/jobs/${job.id}/nest`, until), (answer) => update(loops, nest(answer)));
  }

  return { element, show };
}
