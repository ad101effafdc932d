// What the trials taught: how they ended, and which knobs mattered.

import { here } from "../../lib/address.js";
import { h } from "../../lib/dom.js";
import { compared, count, number, percent } from "../../lib/format.js";
import { empty } from "../../parts/states.js";
import { badge, bar, toneOf } from "../../parts/widgets.js";
import { OUTCOMES, isLive } from "./facts.js";

const MOST_KNOBS = 6;
const LEAST_SHARE = 0.01;

const MEANINGS = {
  block: "How much of an axis each task takes",
  chunk: "Whether a long sum is done in pieces that fit the cache",
  inline: "Whether values are stored, or computed at each use",
  order: "The direction in which tiles are walked",
  pack: "Whether an input is copied into a better layout",
  partials: "Into how many parts a long sum is shared out",
  place: "Inside which loop it is computed",
  prefetch: "How far ahead data is fetched",
  sharers: "How many steps use each row of a table together",
  tile: "The block of results kept in registers",
  unroll: "How many steps of a loop are written out",
  widen: "Whether narrow numbers are converted once",
  windows: "How many short loops are written out whole",
};

export function outcomes(job, examples, fastest) {
  if (!job.trials) return empty("No trials yet", "Each is counted here as it ends.");
  const failures = Object.entries(job.failures).sort(([, a], [, b]) => b - a);
  const measured = failures.reduce((rest, [, each]) => rest - each, job.trials);
  const rows = [["measured", measured], ...failures].map(([outcome, total]) => {
    const example = outcome === "measured" ? fastest : examples[outcome];
    const link = example && h("a", { href: here({ trial: example.number }) }, `Example: trial ${example.number}`);
    return h(
      "li",
      { "data-key": outcome },
      h("div", { class: "row spread" }, badge(outcome), h("strong", {}, number(total))),
      bar(total / job.trials, toneOf(outcome)),
      h("small", {}, `${OUTCOMES[outcome]} `, link),
      example?.detail && h("samp", { class: "clipped" }, example.detail),
    );
  });
  const none = Object.keys(OUTCOMES).filter((each) => each !== "measured" && !job.failures[each]);
  const rest = none.length > 0 && h("li", { "data-key": "none", class: "row" }, none.map((each) => h("small", {}, `0 ${each.replace("_", " ")}`)));
  return h("ul", { class: "ranking" }, rows, rest);
}

function knobRow({ key, stage, name, share, values }) {
  const row = ({ value, trials, relative_time: relative }) =>
    h("li", {}, h("code", {}, value), h("small", {}, `${compared(relative)} · ${count(trials, "trial")}`));
  const meaning = MEANINGS[name.split(".").at(-1).replace(/\d+$/, "")];
  const label = h("span", {}, h("code", {}, stage ? `${stage}.${name}` : name), h("small", {}, meaning));
  return h(
    "details",
    { class: "knob", "data-key": key },
    h("summary", {}, label, bar(share), h("strong", {}, percent(share))),
    h("small", {}, "The values tried most, each with its median time against the default's:"),
    h("ul", {}, values.map(row)),
  );
}

export function knobs(job, { trials, fewest, items }) {
  const advice = isLive(job) ? "This fills in as the job goes on." : "Tune longer to find out.";
  if (!items) return empty("Too few trials to tell", `It takes ${fewest} timed trials of the search, and there are ${trials}. ${advice}`);
  const shown = items.filter((knob) => knob.share >= LEAST_SHARE).slice(0, MOST_KNOBS);
  if (!shown.length) return empty("No knob stands out", `None explains more than chance would. ${advice}`);
  const caveat = `From ${count(trials, "trial")}. Each knob is judged alone, so those that changed together share the credit.`;
  return [shown.map(knobRow), h("p", { class: "footnote" }, caveat)];
}
