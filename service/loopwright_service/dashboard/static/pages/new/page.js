// The form for a new job, checked by the service as it is typed.

import { ServiceError, get, post } from "../../lib/api.js";
import { h, update } from "../../lib/dom.js";
import { metric, sentence, sizeText } from "../../lib/format.js";
import { session } from "../../lib/session.js";
import { debounced } from "../../lib/timing.js";
import { budgetField } from "../../parts/budget.js";
import { acting, empty, load, notice, prose } from "../../parts/states.js";
import { card, field, heading, select } from "../../parts/widgets.js";
import { editor } from "./editor.js";
import { parameters } from "./parameters.js";

const EXAMPLE = `def row_sum(A: f32[M, N]) -> f32[M]:
    S[i] = sum(A[i, k] for k in range(N))
    return S`;

const NUMERICS = [
  ["default", "Fastest"],
  ["fixed", "Fixed: the same bits from every schedule"],
];

const MOST_THREADS = 1024;

let draft = null; // Kept while the user looks at other pages.
let ownText = ""; // Kept while the user looks through the library.

export function newJobPage(root, { query, signal }) {
  const body = h("div");
  root.append(heading("New job", "Say what to compute and at which sizes. Loopwright searches for the fastest way."), body);
  if (!session.may("submit")) {
    body.append(empty("Your token may only read", "To start jobs, sign out, and sign in with a token whose scope is `submit`."));
    return;
  }
  const earlier = () => query.like && get(`v1/jobs/${encodeURIComponent(query.like)}`, signal);
  load(body, signal, () => Promise.all([get("ui/choices", signal), earlier()]), ([choices, job]) => {
    body.replaceChildren(form(choices, job ? draftOf(job) : draft, signal));
  });
}

function draftOf(job) {
  const typed = (values, text) => Object.fromEntries(Object.entries(values).map(([name, each]) => [name, text(each)]));
  return { ...job, sizes: typed(job.sizes, sizeText), ranges: typed(job.ranges, (ends) => ends.join("..")) };
}

function targetOptions({ targets, staffed }) {
  const option = (target) => [target, staffed.includes(target) ? target : `${target} (waits for a worker)`];
  return [...new Set([...staffed, ...targets])].filter((each) => !staffed.some((isa) => isa.startsWith(`${each}:`))).map(option);
}

function form(choices, start, signal) {
  const verdict = h("div", { id: "verdict", class: "notices", "aria-live": "polite" });
  const trouble = h("div");
  const changed = debounced(200, signal, () => check().catch(report));
  const source = editor({ "aria-label": "Operator's text", "aria-describedby": "verdict", placeholder: EXAMPLE }, () => {
    library.value = choices.library.find((each) => each.source === source.text)?.name ?? "";
    if (!library.value) ownText = source.text;
    changed();
  });
  const library = select(
    { onchange: () => (source.text = choices.library.find((each) => each.name === library.value)?.source ?? ownText) },
    [["", "Your own, typed below"], ...choices.library.map(({ name, summary }) => [name, `${name} – ${summary.replaceAll("`", "")}`])],
  );
  const given = parameters(changed);
  const target = select({ onchange: offerThreads }, targetOptions(choices));
  const threads = h("input", { type: "number", min: 1, max: MOST_THREADS, placeholder: "all of a worker's" });
  const threadsField = field("Threads", threads);
  const numerics = select({ onchange: changed }, NUMERICS);
  const budget = budgetField("Budget", "30s");
  const stopEarly = h("input", { type: "checkbox", checked: true });
  let checks = 0;

  function offerThreads() {
    threads.disabled = threadsField.hidden = !target.value.startsWith("cpu");
  }

  function report(error) {
    if (error instanceof ServiceError) update(verdict, notice("bad", prose(sentence(error.message))));
    else if (!signal.aborted) throw error;
  }

  function finding({ operator, error, field_errors: fieldErrors, job, cost }) {
    const place = (fault) => h("button", { class: "link", type: "button", onclick: () => source.goTo(fault) }, `Line ${fault.line}, column ${fault.column}`);
    const remark = (tone, fault) => notice(tone, fault.line && [place(fault), ": "], fault.detail);
    const missing = Object.entries(operator?.sizes ?? {}).filter(([name, fallback]) => fallback === null && !given.sizes.get(name)?.trim());
    return [
      error && remark("bad", error),
      Object.entries(fieldErrors).map(([name, advice]) => notice("bad", `${name}: ${advice}`)),
      !error && missing.length > 0 && notice("plain", `The text is sound. Now fill in ${missing.map(([name]) => name).join(", ")}.`),
      job && notice("good", `Ready. One call does up to ${metric(cost.operations, "")} operations on ${metric(cost.bytes, "B")} of data.`),
      operator?.warnings.map((warning) => remark("warn", warning)),
    ];
  }

  /** An answer is shown only if nothing newer has been asked. */
  async function check() {
    const mine = ++checks;
    const [sizes, ranges] = [given.sizes, given.ranges].map((values) => Object.fromEntries(values));
    draft = { source: source.text, sizes, ranges, constant: [...given.constant], numerics: numerics.value };
    if (!draft.source.trim()) {
      update(verdict, notice("plain", "Pick an operator from the library, or type one like the example."));
      return {};
    }
    const answer = await post("ui/check", draft, signal);
    if (mine === checks) {
      source.mark(answer.error);
      if (answer.operator) given.show(answer);
      update(verdict, finding(answer));
    }
    return answer;
  }

  async function submit() {
    const { job } = await check();
    if (!job) throw new ServiceError(422, "this cannot be submitted yet; see the note under the operator's text");
    const settings = { target: target.value, budget_seconds: budget.seconds(), stop_early: stopEarly.checked };
    if (threads.value && !threads.disabled) settings.threads = threads.valueAsNumber;
    const { id } = await post("v1/jobs", { ...job, ...settings }, signal);
    location.hash = `#/jobs/${id}`;
  }

  for (const kind of ["sizes", "ranges"]) {
    for (const [name, text] of Object.entries(start?.[kind] ?? {})) given[kind].set(name, text);
  }
  start?.constant.forEach((name) => given.constant.add(name));
  numerics.value = start?.numerics ?? "default";
  if ([...target.options].some((option) => option.value === start?.target)) target.value = start.target;
  threads.value = start?.threads ?? "";
  offerThreads();
  source.text = start?.source ?? "";

  return h(
    "form",
    { class: "columns", onsubmit: acting(trouble, submit) },
    card("Operator", "What to compute, with no word on how.", h("div", { class: "stack" }, field("Library", library), source.element, verdict)),
    card(
      "Settings",
      null,
      h(
        "div",
        { class: "stack" },
        given.element,
        field("Target", target),
        threadsField,
        field("Numerics", numerics),
        budget.element,
        h("label", { class: "check" }, stopEarly, "Stop early once nothing improves"),
        trouble,
        h("button", { class: "button primary" }, "Start tuning"),
      ),
    ),
  );
}
