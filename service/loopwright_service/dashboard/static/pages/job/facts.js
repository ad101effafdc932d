// What a job's figures mean.

import { compared } from "../../lib/format.js";

export function isLive(job) {
  return job.state === "queued" || job.state === "running";
}

/** Over the default schedule, once both have been timed. */
export function speedUp(job) {
  return job.best && job.default_seconds ? job.default_seconds / job.best.seconds : null;
}

/**
 * Gives a trial its `time` at the machine's present speed, and its `ratio` to the default's. Trials are timed beside
 * the best kernel, so when a later race corrects that one's lead, all that came after it move too.
 */
export function steadying(job, winner) {
  const factor = speedUp(job);
  const correction = factor && winner?.relative_time && !isRange(job) ? 1 / (factor * winner.relative_time) : 1;
  return (trial) => {
    trial.ratio = trial.relative_time && trial.relative_time * (trial.number >= winner?.number ? correction : 1);
    trial.time = trial.ratio && job.default_seconds ? trial.ratio * job.default_seconds : trial.seconds;
    return trial;
  };
}

/** When each best kernel came, and its time. One that won a late rematch is shown no earlier than its forerunner. */
export function bestSoFar(job, best, trials) {
  if (!job.best || !best) return [];
  let elapsed = 0;
  return best.steps.map(({ trial, factor }) => {
    const own = trial && trials.findLast((each) => each.number <= trial);
    elapsed = Math.max(elapsed, own?.elapsed ?? 0);
    const time = own?.number === trial && own?.ratio && !isRange(job) ? own.time : factor * job.best.seconds;
    return { elapsed, time: Math.max(time, job.best.seconds) };
  });
}

export function isRange(job) {
  return Object.values(job.sizes).some((size) => typeof size !== "number");
}

export function rateUnit(work) {
  return work.is_f32 || work.uses_tensor_cores ? "FLOP/s" : "op/s";
}

export function againstDefault({ ratio }) {
  const words = compared(ratio);
  return `${words} ${words.endsWith("same") ? "as" : "than"} the default`;
}

export const OUTCOMES = {
  measured: "Gave right results, and was timed.",
  wrong: "Gave a wrong result in the checks, so it was thrown away.",
  crashed: "Brought down the process that ran it.",
  timed_out: "Was far slower than the best, and was cut off.",
  refused: "The compiler would not build its schedule.",
};
