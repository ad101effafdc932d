// The top of a job's page: what it is, how it stands, and its result in figures and in words.

import { h } from "../../lib/dom.js";
import { count, duration, isGain, metric, number, sentence, span, times } from "../../lib/format.js";
import { notice, prose } from "../../parts/states.js";
import { badge, bar, machine, moment, particulars, tile, toneOf } from "../../parts/widgets.js";
import { isLive, isRange, rateUnit, speedUp } from "./facts.js";

const ENDINGS = {
  budget: "It used its whole budget, so tuning longer may find more.",
  converged: "It stopped early, since nothing had improved for long.",
  exhausted: "There was nothing more to try.",
};

export function title(job, docstring) {
  const where = [job.target, machine(job)].filter(Boolean).join(" · ");
  return [
    h("div", { class: "row" }, h("h1", {}, job.name), badge(job.state)),
    h("p", { class: "docstring" }, docstring && prose(docstring.trim().split(/\n\s*\n/)[0])),
    particulars(job),
    h("p", { class: "muted" }, `${where} · submitted `, moment(job.created_at)),
  ];
}

function result(job) {
  const factor = speedUp(job);
  if (!job.best) return isLive(job) ? "The first kernel usually comes within seconds." : "It has no kernel.";
  const best = isLive(job) ? "The best kernel so far" : "The best kernel";
  if (!factor) return `${best} passed every check.`;
  if (isGain(factor)) return `${best} passed every check, and is ${times(factor)} as fast as the one you get without tuning.`;
  return `${best} passed every check, and is no faster than the one you get without tuning.`;
}

export function verdict(job) {
  if (job.waiting) {
    const advice = ` Start one with \`loopwright worker --target ${job.target}\`, or cancel this job.`;
    return notice("warn", sentence(job.waiting), prose(advice));
  }
  if (job.state === "queued") return notice("plain", "Waiting for its turn. ", h("a", { href: "#/workers" }, "See what the workers are doing."));
  if (job.state === "failed") {
    return notice("bad", prose(`It failed: ${job.error}. `), h("a", { href: `#/new?like=${job.id}` }, "Edit it and submit again."));
  }
  if (job.state === "succeeded" && !job.best) return notice("warn", "Its kernel has been revoked. Tune longer to find another.");
  const ending = job.state === "cancelled" ? "It was cancelled; Tune longer goes on from here." : ENDINGS[job.ending];
  return notice(job.state === "succeeded" ? "good" : "plain", [result(job), ending].join(" "));
}

export function tiles(job, work) {
  const [seconds, factor] = [job.best?.seconds, speedUp(job)];
  const failures = Object.values(job.failures).reduce((sum, each) => sum + each, 0);
  const pace = isRange(job) ? "a geometric mean across the range" : work && seconds ? rate(work, seconds) : "for one call";
  const plain = seconds && job.plain_seconds && `${times(job.plain_seconds / seconds)} over plain loops`;
  const share = job.state === "succeeded" ? 1 : job.spent_seconds / job.budget_seconds;
  return [
    tile("Best time", seconds ? duration(seconds) : "–", pace),
    tile(
      "Speed-up",
      factor ? h("span", { class: isGain(factor) && "gain" }, times(factor)) : "–",
      [job.default_seconds && `over the default's ${duration(job.default_seconds)}`, plain].filter(Boolean).join(" · "),
    ),
    tile("Trials", number(job.trials), failures ? `${count(failures, "candidate")} gave no time` : "candidates checked and timed"),
    tile("Time spent", [span(job.spent_seconds), h("small", {}, ` of ${span(job.budget_seconds)}`)], bar(share, toneOf(job.state))),
  ];
}

/** The rest of what was asked for, and where and when it ran. */
export function request(job) {
  const ranges = Object.entries(job.ranges).map(([name, ends]) => `${name} ${ends.join("..")}`);
  const rows = {
    Job: h("code", {}, job.id),
    Search: [`${job.sampler} sampler`, job.seed !== null && `seed ${job.seed}`, job.stop_early && "may stop early"].filter(Boolean).join(", "),
    Priority: String(job.priority),
    "Test values": [job.has_inputs && "sample inputs", ...ranges].filter(Boolean).join(", ") || "random",
    Worker: job.worker && h("code", {}, job.worker),
    Started: job.started_at && new Date(job.started_at).toLocaleString(),
    Ended: job.finished_at && new Date(job.finished_at).toLocaleString(),
  };
  return Object.entries(rows).map(([name, value]) => value && [h("dt", {}, name), h("dd", {}, value)]);
}

function rate(work, seconds) {
  return `${metric(work.operations / seconds, rateUnit(work))} · ${metric(work.bytes / seconds, "B/s")}`;
}
