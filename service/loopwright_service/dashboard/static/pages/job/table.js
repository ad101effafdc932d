// The trials as a table, a few at a time.

import { here } from "../../lib/address.js";
import { h, update } from "../../lib/dom.js";
import { compared, duration, number, span } from "../../lib/format.js";
import { empty } from "../../parts/states.js";
import { badge, select, table } from "../../parts/widgets.js";
import { OUTCOMES } from "./facts.js";

const PAGE_TRIALS = 8;

const ORDERS = {
  "Fastest first": (a, b) => (a.time ?? 1e9) - (b.time ?? 1e9),
  "Latest first": (a, b) => b.number - a.number,
  "Earliest first": (a, b) => a.number - b.number,
};

export function trialTable(hasParts) {
  const body = h("div", { class: "compact" });
  const onchange = () => turnTo(0);
  const order = select({ "aria-label": "Order", onchange }, Object.keys(ORDERS).map((each) => [each, each]));
  const outcomes = Object.keys(OUTCOMES).map((each) => [each, `Only ${each.replace("_", " ")}`]);
  const outcome = select({ "aria-label": "Outcome", onchange }, [["", "Any outcome"], ...outcomes]);
  const compare = h("a", { class: "button" }, "Compare two");
  let [trials, winner, first] = [[], null, 0];

  const columns = [
    ["Trial", (trial) => h("a", { href: here({ trial: trial.number, against: null }) }, `Trial ${trial.number}`), "whole"],
    ["Outcome", (trial) => [badge(trial.outcome), trial.number === winner && h("span", { class: "badge busy" }, "best")]],
    ...(hasParts ? [["Sizes", (trial) => (trial.part ? h("code", {}, trial.part) : "all")]] : []),
    ["Time", (trial) => (trial.time ? duration(trial.time) : "–"), "figure"],
    ["Against the default", (trial) => (trial.ratio ? compared(trial.ratio) : "–"), "figure wide"],
    ["Ended at", (trial) => span(trial.elapsed), "figure muted wide"],
  ];

  function turnTo(start) {
    const rows = trials.filter((trial) => !outcome.value || trial.outcome === outcome.value).sort(ORDERS[order.value]);
    if (start >= 0 && start < Math.max(rows.length, 1)) first = start;
    compare.hidden = trials.length < 2;
    if (!compare.hidden) {
      const other = winner && winner !== trials[0].number ? winner : trials.at(-1).number;
      compare.href = here({ trial: other, against: trials[0].number });
    }
    if (!rows.length) return update(body, empty("No trial ended so", "Choose another outcome."));
    const last = Math.min(first + PAGE_TRIALS, rows.length);
    const turn = (text, by, isEnd) => h("button", { class: "button", "aria-disabled": String(isEnd), onclick: () => turnTo(first + by) }, text);
    update(
      body,
      table(columns, rows.slice(first, last), (trial) => trial.number),
      h(
        "div",
        { class: "pager" },
        h("small", {}, `${number(first + 1)}–${number(last)} of ${number(rows.length)}`),
        turn("Previous", -PAGE_TRIALS, first === 0),
        turn("Next", PAGE_TRIALS, last === rows.length),
      ),
    );
  }

  return {
    elements: [h("div", { class: "filters" }, order, outcome, compare), body],

    show(...data) {
      [trials, winner] = data;
      turnTo(first);
    },
  };
}
