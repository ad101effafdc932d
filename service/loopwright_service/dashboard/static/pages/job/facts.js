// What a job's figures mean.

import { compared } from "../../lib/format.js";

export function isLive(job) {
  return job.state === "queued" || job.state === "running";
}

/** Over the default schedule, once both have been timed. */
export function speedUp(job) {
  return job.best && job.default_seconds ? job.default_seconds / job.best.seconds : null;
}

/** A machine's speed drifts, so trials are timed beside the best kernel. This is one's time at today's speed. */
export function steadyTime(job, { seconds, relative_time: relative }) {
  return relative && job.default_seconds ? relative * job.default_seconds : seconds;
}

/** When each best kernel came, and its time. One that won a late rematch is shown no earlier than its forerunner. */
export function bestSoFar(job, best, trials) {
  if (!job.best || !best) return [];
  let elapsed = 0;
  return best.steps.map(({ trial, factor }) => {
    if (trial) elapsed = Math.max(elapsed, trials.findLast((each) => each.number <= trial)?.elapsed ?? 0);
    return { elapsed, time: factor * job.best.seconds };
  });
}

export function isRange(job) {
  return Object.values(job.sizes).some((size) => typeof size !== "number");
}

export function rateUnit(work) {
  return work.is_f32 || work.uses_tensor_cores ? "FLOP/s" : "op/s";
}

export function againstDefault({ relative_time: relative }) {
  const words = compared(relative);
  return `${words} ${words.endsWith("same") ? "as" : "than"} the default`;
}

export const OUTCOMES = {
  measured: "Gave right results, and was timed.",
  wrong: "Gave a wrong result in the checks, so it was thrown away.",
  crashed: "Brought down the process that ran it.",
  timed_out: "Was far slower than the best, and was cut off.",
  refused: "The compiler would not build its schedule.",
};
