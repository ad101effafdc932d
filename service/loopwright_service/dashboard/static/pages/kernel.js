// One key's winners: their evidence, and rolling back to one.

import { withQuery } from "../lib/address.js";
import { download, get, post } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { compared, count, duration } from "../lib/format.js";
import { session } from "../lib/session.js";
import { code, schedule } from "../parts/code.js";
import { ask } from "../parts/dialog.js";
import { acting, load, notice } from "../parts/states.js";
import { badge, card, machine, moment, pager, particulars } from "../parts/widgets.js";

const PAGE_WINNERS = 20;

const CHECKS = {
  reference: "Agrees with an independent float64 reference",
  baseline: "Agrees with the first checked kernel at every point",
  guard_bands: "Writes nothing outside its results",
  fresh_inputs: "Right on inputs that the search never saw",
  small_integers: "Exact on small integers",
  same_bits: "Gives the same bits on every call",
};

function evidence(winner) {
  const { checks = [], samples, race, format, ...others } = winner.evidence;
  const facts = [
    samples && `Its time is the median of ${count(samples, "timing")}.`,
    race
      ? `Against ${race.against.slice(0, 12)} it was ${compared(race.ratio)}, in ${count(race.pairs, "round")} timed in turn.`
      : "It replaced no kernel in a race.",
    `Compiler ${winner.compiler_version}, on ${winner.chip}; ${winner.signature ? "signed" : "not signed"}.`,
    ...Object.entries(others).map(([name, value]) => `${name}: ${JSON.stringify(value)}`),
  ];
  return h(
    "div",
    { class: "columns even" },
    h("ul", { class: "checks" }, checks.map((name) => h("li", {}, CHECKS[name] ?? name))),
    h("ul", { class: "facts" }, facts.filter(Boolean).map((fact) => h("li", {}, fact))),
  );
}

export function kernelPage(root, { id, query, signal }) {
  const trouble = h("div");
  const body = h("div", { class: "stack" });
  root.append(h("a", { class: "back", href: "#/kernels" }, "Kernels"), trouble, body);
  const path = withQuery(`ui/kernels/${id}`, { cursor: query.cursor, limit: PAGE_WINNERS });
  const refresh = () => load(body, signal, () => get(path, signal), show);

  async function change(action, { operator, sizes, target, chip, threads, constant, numerics }, more) {
    await post(`v1/kernels/${action}`, { operator, sizes, target, chip, threads, constant, numerics, ...more }, signal);
    await refresh();
  }

  function hold(winner, verb) {
    const text = `Every client will be served ${winner.artifact.slice(0, 12)}, and no job will replace it until you release it.`;
    const work = () => change("rollback", winner, { artifact: winner.artifact });
    ask(root, { title: `${verb}?`, verb, work }, h("p", {}, text));
  }

  function entry(winner, served) {
    const isServed = winner.id === served?.id;
    const verb = isServed ? "Hold" : "Roll back";
    const actions = winner.state !== "revoked" && [
      h("button", { class: "button", onclick: acting(trouble, () => download(winner.artifact, winner.file)) }, "Download"),
      session.may("admin") && !winner.held && h("button", { class: "button", onclick: () => hold(winner, verb) }, verb),
    ];
    const origin = h("a", { href: withQuery(`#/jobs/${winner.job}`, { trial: winner.trial }) }, winner.trial ? `trial ${winner.trial}` : "its job");
    return h(
      "li",
      { "data-key": winner.id, class: isServed && "served" },
      h(
        "div",
        { class: "row" },
        h("strong", {}, duration(winner.seconds)),
        badge(winner.held ? "held" : winner.state === "present" ? "served" : winner.state),
        h("code", { title: winner.artifact }, winner.artifact.slice(0, 12)),
        h("span", { class: "muted" }, moment(winner.created_at), ", in ", origin),
        h("div", { class: "actions" }, actions),
      ),
      winner.revocation && notice("bad", `Revoked: ${winner.revocation}`),
      h("details", { open: isServed }, h("summary", {}, "Evidence"), evidence(winner)),
      h("details", {}, h("summary", {}, "Schedule"), schedule("Schedule", winner.schedule)),
    );
  }

  function show({ key, source, served, items, next }) {
    document.title = `${key.name} · Loopwright`;
    const onclick = acting(trouble, () => change("release", served));
    const release = served?.held && session.may("admin") && h("button", { class: "button primary", onclick }, "Release");
    const title = h("div", {}, h("h1", {}, key.name), particulars(key), h("p", { class: "muted" }, `${key.target} · ${machine(key)}`));
    const explanation = "Latest first. Times from different moments do not compare well; each race under Evidence does.";
    update(
      body,
      h("header", { class: "heading" }, title, h("div", { class: "actions" }, release)),
      h(
        "div",
        { class: "notices" },
        served?.held && notice("warn", `${served.artifact.slice(0, 12)} is held: no job replaces it until it is released.`),
        !served && notice("warn", "No kernel is served for this key. ", h("a", { href: `#/new?like=${key.job}` }, "Tune it again.")),
        !session.may("admin") && notice("plain", "To roll back or release, sign in with an admin token."),
      ),
      card("History", explanation, h("ol", { class: "history" }, items.map((each) => entry(each, served))), pager(query.cursor, next)),
      card("Operator", null, code("Operator", source)),
    );
  }

  refresh();
}
