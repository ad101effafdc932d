// The list of jobs, live.

import { here, withQuery } from "../lib/address.js";
import { h, update } from "../lib/dom.js";
import { count, duration, isGain, number, span, times } from "../lib/format.js";
import { filters } from "../parts/filters.js";
import { liveList } from "../parts/listing.js";
import { empty } from "../parts/states.js";
import { badge, bar, hardware, heading, moment, named, pager, table, toneOf } from "../parts/widgets.js";
import { speedUp } from "./job/facts.js";

const STATES = ["running", "queued", "succeeded", "failed", "cancelled"];
const PAGE_JOBS = 25;

const COLUMNS = [
  ["Operator", (job) => named(`#/jobs/${job.id}`, job), "lead"],
  ["State", (job) => badge(job.state)],
  ["Progress", progress, "progress"],
  ["Target", hardware],
  ["Best time", (job) => (job.best ? duration(job.best.seconds) : "–"), "figure"],
  ["Speed-up", gain, "figure"],
  ["Submitted", (job) => moment(job.created_at), "figure muted"],
];

function progress(job) {
  if (job.waiting) return h("a", { href: "#/workers" }, "No worker fits it");
  if (job.error) return h("small", { class: "clipped", title: job.error }, job.error);
  const share = job.state === "succeeded" ? 1 : job.spent_seconds / job.budget_seconds;
  const text = `${count(job.trials, "trial")} · ${span(job.spent_seconds)} of ${span(job.budget_seconds)}`;
  return [bar(share, toneOf(job.state)), h("small", {}, text)];
}

function gain(job) {
  const factor = speedUp(job);
  return factor ? h("span", { class: isGain(factor) ? "gain" : "muted" }, times(factor)) : "–";
}

function stateLinks(chosen, counts) {
  const link = (state, text, total) =>
    h(
      "a",
      { href: here({ state, cursor: null }), "aria-current": state === chosen && "true" },
      text,
      counts && h("small", {}, number(total ?? 0)),
    );
  const all = Object.values(counts ?? {}).reduce((sum, each) => sum + each, 0);
  return [link(undefined, "all", all), STATES.map((state) => link(state, state, counts?.[state]))];
}

function listing({ items, next, states }, query) {
  if (items.length) return [table(COLUMNS, items, (job) => job.id), pager(query.cursor, next)];
  if (Object.keys(states).length) return empty("No job matches", "Try other filters.", ["#/jobs", "Show all jobs"]);
  const advice = "A job searches for the fastest correct kernel for one operator. Start one here, or with `loopwright submit`.";
  return empty("No jobs yet", advice, ["#/new", "Tune your first operator"]);
}

export function jobsPage(root, { query, signal }) {
  const links = h("nav", { class: "segments", "aria-label": "State" });
  const controls = filters(signal, links);
  const list = liveList(signal);
  const explanation = "Each searches for the fastest correct kernel for one operator. Speed-ups are over the untuned default.";
  root.append(
    heading("Jobs", explanation, h("a", { class: "button primary", href: "#/new" }, "New job")),
    controls.element,
    list.element,
  );
  let counts;

  function show(query) {
    controls.show(query);
    update(links, stateLinks(query.state, counts));
    const { state, name, target, cursor } = query;
    list.show(withQuery("ui/jobs", { state, name, target, cursor, limit: PAGE_JOBS }), (page) => {
      counts = page.states;
      update(links, stateLinks(state, counts));
      return listing(page, query);
    });
  }

  show(query);
  return show;
}
