// What can be done with a job.

import { download, post } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { session } from "../../lib/session.js";
import { budgetField } from "../../parts/budget.js";
import { ask } from "../../parts/dialog.js";
import { acting } from "../../parts/states.js";
import { isLive } from "./facts.js";

function tuneLonger(job, { root, signal }) {
  const budget = budgetField("More time", "1m");
  const how = isLive(job)
    ? `This adds to the job's budget.${job.stop_early ? " It still ends early once nothing improves." : ""}`
    : "A new job goes on from these trials, for all of this time. The best kernel stays unless a faster one beats it.";

  async function work() {
    const { id } = await post(`ui/jobs/${job.id}/longer`, { seconds: budget.seconds() }, signal);
    location.hash = `#/jobs/${id}`;
  }

  ask(root, { title: "Tune longer", verb: "Tune", work }, h("p", { class: "muted" }, how), budget.element);
}

/** A failure is told in `page.trouble`. */
export function actions(job, best, page) {
  const button = (text, onclick, attributes) => h("button", { class: "button", "data-key": text, onclick, ...attributes }, text);
  const guarded = session.may("submit") ? {} : { disabled: true, title: "This needs a token with the scope submit." };
  const cancel = acting(page.trouble, () => post(`v1/jobs/${job.id}/cancel`, {}, page.signal));
  const save = acting(page.trouble, () => download(best.artifact, best.file));
  return [
    isLive(job) && button("Cancel", cancel, guarded),
    button("Tune longer", () => tuneLonger(job, page), guarded),
    button("Download", save, { class: "button primary", disabled: !best }),
  ];
}
