// A job's page. It loads what has happened in one piece, and then follows the job's events from there.

import { trialChart } from "../../charts/trials.js";
import { here } from "../../lib/address.js";
import { get } from "../../lib/api.js";
import { h, update } from "../../lib/dom.js";
import { duration } from "../../lib/format.js";
import { follow } from "../../lib/stream.js";
import { throttled } from "../../lib/timing.js";
import { code } from "../../parts/code.js";
import { empty, failed, load } from "../../parts/states.js";
import { card } from "../../parts/widgets.js";
import { actions } from "./actions.js";
import { againstDefault, bestSoFar, isLive, isRange, steadying } from "./facts.js";
import { knobs, outcomes } from "./findings.js";
import { inspector } from "./inspector.js";
import { kernelCards } from "./kernel.js";
import { roofline } from "./roofline.js";
import { request, tiles, title, verdict } from "./summary.js";
import { trialTable } from "./table.js";

const LEGEND = { dot: "a trial", record: "the best so far", baseline: "the default", winner: "the best kernel" };
const SEARCH = "Each candidate's time for one call, as tuning went on. Lower is faster. Click one to open it.";
const RANGE_SEARCH = "Most candidates are for one part of the range, and are drawn as if the whole had gained as much. Click one to open it.";
const PEAK_RETRY_MILLISECONDS = 5000;

export function jobPage(root, { id, query, signal }) {
  const body = h("div", { class: "stack" });
  root.append(h("a", { class: "back", href: "#/jobs" }, "Jobs"), body);
  let onQuery = (next) => (query = next);
  load(body, signal, () => get(`ui/jobs/${id}`, signal), (overview) => {
    onQuery = fill(body, overview, { root, signal, trouble: h("div"), job: overview.job, best: null, steady: steadying(overview.job) });
    onQuery(query);
  });
  return (next) => onQuery(next);
}

function describe(trial) {
  const standing = trial.ratio && againstDefault(trial);
  return [
    h("strong", {}, `Trial ${trial.number}: ${trial.time ? duration(trial.time) : trial.outcome.replace("_", " ")}`),
    h("div", {}, [standing, trial.part].filter(Boolean).join(" · ")),
  ];
}

function noTrials(job) {
  if (job.trials) return empty("Its trials have been removed", "`loopwright gc` does that for old jobs. Tune longer to make new ones.");
  if (isLive(job)) return empty("No trials yet", "They appear here as they end; there is no need to reload.");
  return empty("It made no trials", job.state === "failed" ? "Put right what made it fail, and submit it again." : "Tune longer to start the search.");
}

function fill(body, { points, docstring }, page) {
  const { signal } = page;
  const path = `ui/jobs/${page.job.id}`;
  const trials = points.map(([number, elapsed, outcome, seconds, relative_time, part]) => ({ number, elapsed, outcome, seconds, relative_time, part }));
  let examples = {};

  const regions = Object.fromEntries(["title", "verdict", "blank", "roofline", "knobs", "outcomes"].map((name) => [name, h("div")]));
  const [buttons, figures] = [h("div", { class: "actions" }), h("dl", { class: "tiles" })];
  const terms = h("dl", { class: "terms" });
  const chart = trialChart(signal, { describe, onOpen: (trial) => (location.hash = here({ trial: trial.number })) });
  const legend = h("ul", { class: "legend" }, Object.entries(LEGEND).map(([kind, text]) => h("li", { class: kind }, text)));
  const plot = h("div", { class: "plot" }, chart.element, legend);
  const [table, kernel, dialog] = [trialTable(isRange(page.job)), kernelCards(page), inspector(page)];
  const limits = card("Roofline", "No kernel can outrun the machine's memory (the slope) or its arithmetic (the flat).", regions.roofline);
  const analysis = h(
    "div",
    { class: "stack" },
    h(
      "div",
      { class: "columns stretched" },
      card("Which knobs mattered", "A knob is one choice in a schedule. This is the share of the differences in time that it explains.", regions.knobs),
      card("Outcomes", "Only a candidate that passes the checks is timed.", regions.outcomes),
    ),
    card("Trials", "Times are corrected for drift in the machine's speed. One may still be luck, so the best must win a race by 3%.", table.elements),
  );
  document.title = `${page.job.name} · Loopwright`;
  body.replaceChildren(
    h("header", { class: "heading" }, regions.title, buttons),
    page.trouble,
    regions.verdict,
    figures,
    h("div", { class: "columns stretched" }, card("The search", isRange(page.job) ? RANGE_SEARCH : SEARCH, regions.blank, plot), limits),
    analysis,
    h(
      "div",
      { class: "columns stretched" },
      card("Operator", "What is computed. Every candidate is checked against this.", code("Operator", page.job.source)),
      card("Request", null, terms),
    ),
    kernel.element,
    dialog.element,
  );

  const draw = throttled(120, signal, () => {
    const { job, best } = page;
    page.steady = steadying(job, trials.find((trial) => trial.number === best?.trial));
    let fastest = null;
    for (const trial of trials) {
      page.steady(trial);
      if (trial.time && !(fastest?.time <= trial.time)) fastest = trial;
    }
    update(regions.title, title(job, docstring));
    update(buttons, actions(job, best, page));
    update(regions.verdict, verdict(job));
    update(figures, tiles(job, best?.roofline));
    update(regions.outcomes, outcomes(job, examples, fastest));
    update(regions.blank, !trials.length && noTrials(job));
    update(terms, request(job));
    if (job.best && best) update(regions.roofline, roofline(job, best.roofline));
    plot.hidden = analysis.hidden = !trials.length;
    limits.hidden = !job.best;
    const seconds = 1.01 * trials.reduce((most, trial) => Math.max(most, trial.elapsed), Math.max(job.spent_seconds, 1));
    chart.show({ trials, baseline: job.default_seconds, steps: bestSoFar(job, best, trials), seconds });
    table.show(trials, best?.trial);
  });

  const refreshFindings = throttled(2500, signal, () =>
    load(regions.knobs, signal, () => get(`${path}/findings`, signal), (findings) => {
      examples = findings.examples;
      update(regions.knobs, knobs(page.job, findings.knobs));
      draw();
    }),
  );

  let peakTimer;
  const refreshBest = throttled(500, signal, () =>
    load(regions.roofline, signal, () => get(`${path}/best`, signal), (best) => {
      page.best = best;
      draw();
      dialog.offerShortcuts();
      kernel.show(best);
      clearTimeout(peakTimer);
      if (best?.roofline && !best.roofline.peak) peakTimer = setTimeout(refreshBest, PEAK_RETRY_MILLISECONDS);
    }),
  );

  function onEvent(name, data) {
    const before = page.job;
    if (name === "trial") {
      const { number, elapsed_seconds: elapsed, outcome, seconds, relative_time, knobs } = data;
      trials.push({ number, elapsed, outcome, seconds, relative_time, part: knobs.variant ?? null });
    } else if (name === "job") {
      page.job = data;
      if (data.trials !== before.trials || data.state !== before.state) refreshFindings();
      if (data.best?.artifact !== before.best?.artifact || data.state !== before.state) refreshBest();
    }
    draw();
    return !isLive(page.job);
  }

  draw();
  refreshBest();
  refreshFindings();
  if (isLive(page.job)) {
    const onError = (error) => error.mayPass || update(page.trouble, failed(error));
    follow(`v1/jobs/${page.job.id}/events`, signal, { lastId: String(page.job.trials), onEvent, onError });
  }
  return dialog.show;
}
