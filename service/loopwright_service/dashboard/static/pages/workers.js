// The workers and their queues, live.

import { withQuery } from "../lib/address.js";
import { h, update } from "../lib/dom.js";
import { count, number, span } from "../lib/format.js";
import { follow } from "../lib/stream.js";
import { empty, failed, loading, prose } from "../parts/states.js";
import { badge, card, hardware, heading, moment, named, table } from "../parts/widgets.js";

const QUEUE_COLUMNS = [
  ["Hardware", (queue) => [h("strong", {}, queue.target), advice(queue)], "lead"],
  ["Queued jobs", depth, "figure"],
  ["Oldest", (queue) => (queue.queued ? span(queue.oldest_seconds) : "–"), "figure"],
  ["Workers", (queue) => (queue.workers ? `${number(queue.busy)} of ${number(queue.workers)} busy` : "none"), "figure"],
];

const WORKER_COLUMNS = [
  ["Worker", (worker) => [h("strong", {}, worker.host), h("small", {}, worker.id)], "lead"],
  ["State", (worker) => badge(!worker.alive ? "gone" : worker.job ? "busy" : "idle")],
  ["Hardware", hardware],
  ["Present job", ({ job }) => (job ? named(`#/jobs/${job.id}`, job) : "–")],
  ["Last heartbeat", (worker) => `${span(worker.silent_seconds)} ago`, "figure"],
  ["Started", (worker) => moment(worker.started_at), "figure muted"],
];

function depth({ target, queued }) {
  return queued ? h("a", { href: withQuery("#/jobs", { state: "queued", target }) }, count(queued, "job")) : "0";
}

function advice({ target, queued, workers }) {
  const text = `No worker can take these. Start one with \`loopwright worker --target ${target}\``;
  return queued > 0 && !workers && h("small", { class: "warning" }, prose(text));
}

function fleet({ queues, workers }) {
  const none = empty("No worker is running", "Jobs wait until one is. Start it with `loopwright worker`, on this service's database.");
  return [
    queues.length > 0 &&
      card("Queues", "A job waits for a worker with its kind of hardware.", table(QUEUE_COLUMNS, queues, (each) => each.target)),
    card(
      "Machines",
      "A worker that has been silent for 20 s is gone, and another takes over its job.",
      !workers.some((worker) => worker.alive) && none,
      workers.length > 0 && table(WORKER_COLUMNS, workers, (worker) => worker.id),
    ),
  ];
}

export function workersPage(root, { signal }) {
  const body = h("div", { class: "stack" }, loading());
  root.append(heading("Workers", "They compile, check and time the candidates, one job at a time."), body);
  follow("ui/fleet", signal, {
    onEvent: (_, snapshot) => update(body, fleet(snapshot)),
    onError: (error) => (body.querySelector(".card") && error.mayPass) || update(body, failed(error)),
  });
}
