// How near the best kernel is to the machine's limits, drawn and in words.

import { rooflineChart } from "../../charts/roofline.js";
import { h } from "../../lib/dom.js";
import { metric, percent } from "../../lib/format.js";
import { empty } from "../../parts/states.js";
import { rateUnit } from "./facts.js";

const BASES = {
  measured: "The roof is the best that a worker measured here for f32 multiply-adds, and for reading this much data.",
  estimated: "The roof is estimated from one thread, since the machine was busy when a worker timed it. It will try again.",
  rated: "The roof is worked out from the GPU's clocks: f32 without tensor cores, and its main memory.",
};
const TENSOR_CORES = "The roof is worked out from the GPU's clocks: 16-bit products on its tensor cores, and its main memory.";
const NO_PEAK = "A worker does that when it is idle. If none has had a job on this chip with this many threads, tune longer.";

export function roofline(job, work) {
  if (!work) return empty("Not for a range of sizes", "Each size has a place of its own. Tune a single size to see where it lies.", [`#/new?like=${job.id}`, "New job like this"]);
  const { operations, bytes, peak, is_f32: isF32, uses_tensor_cores: usesCores } = work;
  if (!peak) return empty("This machine's limits are not measured yet", NO_PEAK);
  const seconds = job.best.seconds;
  const shares = { arithmetic: operations / peak.operations_per_second / seconds, memory: bytes / peak.bytes_per_second / seconds };
  const limit = shares.arithmetic > shares.memory ? "arithmetic" : "memory";
  const label = `${percent(shares[limit])} of the limit that ${limit} sets`;
  const unit = rateUnit(work);
  const rates = { best: operations / seconds, default: job.default_seconds && operations / job.default_seconds };
  const caveats = [
    !operations && `It does no arithmetic, and moves ${metric(bytes / seconds, "B/s")}.`,
    usesCores ? TENSOR_CORES : BASES[peak.basis],
    !isF32 && !usesCores && "Other types have other limits.",
    shares[limit] > 1 && "A kernel can pass it by reading only part of an input, for example.",
  ];
  return [
    operations > 0 && bytes > 0 && [
      rooflineChart({ intensity: operations / bytes, peak, rates, unit, label }),
      h("ul", { class: "legend" }, h("li", { class: "winner" }, "the best kernel"), h("li", { class: "untuned" }, "the default")),
    ],
    h("p", {}, "The best kernel reaches ", h("strong", {}, label), "."),
    h("p", { class: "footnote" }, caveats.filter(Boolean).join(" ")),
  ];
}
