// What the trials taught: how they ended, and which knobs mattered.

import { here } from "../../lib/address.js";
import { h } from "../../lib/dom.js";
import { compared, count, number, percent } from "../../lib/format.js";
import { empty } from "../../parts/states.js";
import { badge, bar, toneOf } from "../../parts/widgets.js";
import { OUTCOMES, isLive } from "./facts.js";

const MOST_KNOBS = 6;
const LEAST_SHARE = 0.01;

const CPU_KNOBS = {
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

const GPU_KNOBS = {
  ...CPU_KNOBS,
  band: "How many rows of tiles go across together",
  block: "The tile of a block, and of each team in it",
  chunk: "How many terms are staged at each step",
  cores: "Which tensor-core instruction, and who feeds it",
  lanes: "How many threads share a row",
  layout: "An operand's order in shared memory",
  order: "Whether a factor is packed or turned first",
  parts: "Among how many blocks a tile's terms are shared",
  pass: "The queries and keys in each step of attention",
  pipeline: "How many copies are in flight",
  repack: "Whether a constant is laid out once",
  rows: "Which axes make a row",
  shared: "Whether a row waits in shared memory",
  stages: "How deep the pipeline is",
  steps: "The terms in a step, and the pipeline's depth",
  threads: "How many threads a block has",
  vector: "How much of a row a thread takes at once",
  warp: "A warp's shape",
};

export function outcomes(job, examples, fastest) {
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

function knobRow(meanings, { key, stage, name, share, values }) {
  const row = ({ value, trials, relative_time: relative }) =>
    h("li", {}, h("code", {}, value), h("small", {}, `${compared(relative)} · ${count(trials, "trial")}`));
  const meaning = meanings[name.split(".").at(-1).replace(/\d+$/, "")];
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
  const meanings = job.target.startsWith("cuda") ? GPU_KNOBS : CPU_KNOBS;
  return [shown.map((knob) => knobRow(meanings, knob)), h("p", { class: "footnote" }, caveat)];
}
