// One trial, or the difference between two. The address says which, as `?trial=7&against=1`.

import { here } from "../../lib/address.js";
import { get } from "../../lib/api.js";
import { h, update } from "../../lib/dom.js";
import { compared, duration } from "../../lib/format.js";
import { debounced } from "../../lib/timing.js";
import { code, codeDiff, schedule } from "../../parts/code.js";
import { load, notice, prose } from "../../parts/states.js";
import { badge, field, table } from "../../parts/widgets.js";
import { OUTCOMES, againstDefault } from "./facts.js";

export function nest({ text, error }) {
  return error ? notice("warn", prose(`No loop nest: ${error}.`)) : code("Loop nest", text);
}

function standing(trial, sign) {
  const figures = trial.seconds && [
    h("strong", {}, duration(trial.time)),
    trial.ratio && h("span", {}, againstDefault(trial)),
    h("span", { class: "muted" }, `clocked at ${duration(trial.seconds)}`),
  ];
  return [
    h("div", { class: "row", "data-sign": sign }, h("strong", {}, `Trial ${trial.number}`), badge(trial.outcome), figures ?? OUTCOMES[trial.outcome]),
    trial.detail && h("samp", {}, trial.detail),
  ];
}

/** With two trials, only the knobs in which they differ. A trial that did not come from the search has none. */
function knobTable(trials) {
  if (!trials.every((trial) => Object.keys(trial.knobs).length)) return null;
  const names = [...new Set(trials.flatMap((trial) => Object.keys(trial.knobs)))].sort();
  const shown = names.filter((name) => trials.length === 1 || trials[0].knobs[name] !== trials[1].knobs[name]);
  const values = trials.map((trial) => [`Trial ${trial.number}`, (name) => h("code", {}, trial.knobs[name] ?? "–")]);
  const columns = [["Knob", (name) => h("code", {}, name), "lead whole"], ...values];
  return shown.length > 0 && h("details", {}, h("summary", {}, trials.length > 1 ? "Knobs that differ" : "Knobs"), table(columns, shown, String));
}

/** `page.job` and `page.best` are read when a trial is shown. */
export function inspector(page) {
  const body = h("div", { class: "stack" });
  const go = debounced(250, page.signal, () => {
    if (dialog.open && inputs.trial.value && Object.values(inputs).every((input) => input.validity.valid)) {
      location.replace(here({ trial: inputs.trial.value, against: inputs.against.value }));
    }
  });
  const oninput = ({ target }) => {
    target.max = page.job.trials;
    go();
  };
  const numberInput = () => h("input", { type: "number", min: 1, placeholder: "none", oninput });
  const inputs = { trial: numberInput(), against: numberInput() };
  const shortcuts = h("div", { class: "actions" });
  const close = h("button", { class: "button", autofocus: true, onclick: () => dialog.close() }, "Close");
  const dialog = h(
    "dialog",
    { class: "broad", "aria-label": "Trial", onclick: ({ target }) => target === dialog && dialog.close() },
    h("div", { class: "stack" }, h("header", { class: "picker" }, field("Trial", inputs.trial), field("Compared with", inputs.against), shortcuts, close), body),
  );
  dialog.onclose = () => dialog.open || page.signal.aborted || location.replace(here({ trial: null, against: null }));
  let loading;

  function content(trials, signal) {
    const { job } = page;
    const [trial, against] = trials.map(page.steady);
    if (against) {
      const isSamePart = trial.knobs.variant === against.knobs.variant;
      const ratio = isSamePart && trial.seconds && against.seconds ? trial.time / against.time : null;
      const isSame = trial.schedule === against.schedule;
      return [
        h("div", {}, standing(against, "-"), standing(trial, "+")),
        ratio && h("p", {}, `Against trial ${against.number}, trial ${trial.number} is ${compared(ratio)}.`),
        !isSamePart && notice("plain", "They are for different parts of the range, so their times do not compare."),
        isSame && notice("plain", "Their schedules are the same."),
        codeDiff("Difference between the schedules", against.schedule, trial.schedule),
        knobTable([against, trial]),
      ];
    }
    const loops = h("div");
    const ontoggle = () => load(loops, signal, () => get(`ui/jobs/${job.id}/trials/${trial.number}/nest`, signal), (answer) => update(loops, nest(answer)));
    return [
      standing(trial),
      schedule("Schedule", trial.schedule),
      knobTable([trial]),
      trial.outcome !== "refused" && h("details", { ontoggle }, h("summary", {}, "Loop nest"), loops),
    ];
  }

  function offerShortcuts() {
    const shortcut = (text, against) => against && h("button", { class: "button", onclick: () => location.replace(here({ against })) }, text);
    update(shortcuts, shortcut("With the first", 1), shortcut("With the best", page.best?.trial));
  }

  function show(query) {
    loading?.abort();
    if (!query.trial) return dialog.close();
    loading = new AbortController();
    const signal = AbortSignal.any([page.signal, loading.signal]);
    for (const [name, input] of Object.entries(inputs)) {
      if (input.value !== (query[name] ?? "")) input.value = query[name] ?? "";
    }
    offerShortcuts();
    if (!dialog.open) {
      update(body);
      dialog.showModal();
    }
    const fetchTrial = (number) => get(`ui/jobs/${page.job.id}/trials/${encodeURIComponent(number)}`, signal);
    load(body, signal, () => Promise.all([query.trial, query.against].filter(Boolean).map(fetchTrial)), (trials) => {
      update(body);
      update(body, content(trials, signal));
    });
  }

  return { element: dialog, show, offerShortcuts };
}
