// Every trial against time, on a canvas, which takes tens of thousands of them in its stride.

import { h, update } from "../lib/dom.js";
import { count, duration, span } from "../lib/format.js";
import { toneOf } from "../parts/widgets.js";
import { linearScale, logScale } from "./scales.js";

const MARGIN = { left: 62, right: 14, top: 10, bottom: 28 };
const FAILURE_LANE = 26;
const REACH = 24;
const KEYS = { ArrowLeft: -1, ArrowRight: 1, PageUp: -50, PageDown: 50, Home: -Infinity, End: Infinity };

/** A few very slow trials would squeeze the rest into a line, so those lie on the upper edge. */
function timeRange(times, lines) {
  const sorted = Float64Array.from([...times, ...lines]).sort();
  const usual = sorted[Math.floor(0.9 * (sorted.length - 1))];
  const high = Math.max(sorted.findLast((time) => time <= 2 * usual), ...lines);
  const room = Math.max((high / sorted[0]) ** 0.08, 1.05);
  return [sorted[0] / room, high * room];
}

export function trialChart(signal, { describe, onOpen }) {
  const canvas = h("canvas", { tabindex: 0, role: "application" });
  const cursor = h("div", { class: "cursor", hidden: true });
  const tip = h("div", { class: "tip", role: "status" });
  let data = { trials: [] };
  let places = [];
  let chosen = -1;

  function draw() {
    const { clientWidth: width, clientHeight: height } = canvas;
    const { trials, baseline, steps, seconds } = data;
    if (!width || !trials.length) return;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = canvas.getContext("2d");
    const style = getComputedStyle(canvas);
    const colors = new Map();
    const color = (name) => colors.get(name) ?? colors.set(name, style.getPropertyValue(`--${name}`)).get(name);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `12px ${style.fontFamily}`;
    pen.textBaseline = "middle";

    const times = trials.map((trial) => trial.time).filter(Boolean);
    const hasFailures = times.length < trials.length;
    const [left, right, bottom] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
    const top = MARGIN.top + (hasFailures ? FAILURE_LANE : 0);
    const unit = seconds > 7200 ? 3600 : seconds > 120 ? 60 : 1;
    const x = linearScale(0, seconds / unit, left, right);
    const lines = [baseline, ...steps.map((step) => step.time)].filter(Boolean);
    const hasTimes = times.length + lines.length > 0;
    const y = logScale(...(hasTimes ? timeRange(times, lines) : [1, 2]), bottom, top);
    const placeOf = (trial) => [x(trial.elapsed / unit), trial.time ? Math.max(y(trial.time), top) : MARGIN.top + 2];
    places = trials.map(placeOf);

    function stroke(name, lineWidth, points, dashes = []) {
      Object.assign(pen, { strokeStyle: color(name), lineWidth, lineJoin: "round" }).setLineDash(dashes);
      pen.beginPath();
      for (const point of points) pen.lineTo(...point);
      pen.stroke();
    }

    function label(text, textAlign, ...place) {
      Object.assign(pen, { fillStyle: color("muted"), textAlign }).fillText(text, ...place);
    }

    for (const tick of hasTimes ? y.ticks(height / 45) : []) {
      const level = Math.round(y(tick)) + 0.5;
      stroke("line", 1, [[left, level], [right, level]]);
      label(duration(tick), "right", left - 8, level);
    }
    stroke("border", 1, [[left, bottom + 0.5], [right, bottom + 0.5]]);
    for (const tick of x.ticks(width / 90)) label(span(tick * unit), x(tick) > right - 12 ? "right" : "center", x(tick), bottom + 16);
    if (hasFailures) label("failed", "right", left - 8, MARGIN.top + 2);

    const radius = trials.length > 2000 ? 1.25 : trials.length > 300 ? 2.25 : 3.25;
    pen.globalAlpha = 0.6;
    trials.forEach((trial, index) => {
      const [across, down] = places[index];
      pen.fillStyle = color(trial.time ? "dot" : toneOf(trial.outcome));
      if (!trial.time) return pen.fillRect(across - radius / 2, down - 5, radius, 10);
      if (radius < 2) return pen.fillRect(across - radius, down - radius, 2 * radius, 2 * radius);
      pen.beginPath();
      if (down > top) pen.arc(across, down, radius, 0, 2 * Math.PI);
      else for (const [dx, dy] of [[0, -4], [4, 3], [-4, 3]]) pen.lineTo(across + dx, down + dy);
      pen.fill();
    });
    pen.globalAlpha = 1;

    if (baseline) stroke("muted", 1.25, [[left, y(baseline)], [right, y(baseline)]], [5, 4]);
    if (steps.length) {
      const corners = steps.map(placeOf);
      stroke("accent", 2, corners.flatMap(([across, down], index) => [[across, down], [corners[index + 1]?.[0] ?? right, down]]));
      Object.assign(pen, { fillStyle: color("good"), strokeStyle: color("surface"), lineWidth: 2 }).beginPath();
      pen.arc(...corners.at(-1), 6.5, 0, 2 * Math.PI);
      pen.fill();
      pen.stroke();
    }
    choose(chosen);
  }

  function choose(index) {
    chosen = index;
    cursor.hidden = index < 0;
    canvas.classList.toggle("pointing", index >= 0);
    update(tip, index >= 0 && describe(data.trials[index]));
    if (index < 0) return;
    const [across, down] = places[index];
    Object.assign(cursor.style, { left: `${across}px`, top: `${down}px` });
    const left = Math.min(Math.max(across - tip.offsetWidth / 2, 0), canvas.clientWidth - tip.offsetWidth);
    Object.assign(tip.style, { left: `${left}px`, top: `${down < 80 ? down + 14 : down - tip.offsetHeight - 14}px` });
  }

  function nearest({ offsetX, offsetY }) {
    let [found, least] = [-1, REACH];
    places.forEach(([across, down], index) => {
      const distance = Math.hypot(across - offsetX, down - offsetY);
      if (distance < least) [found, least] = [index, distance];
    });
    return found;
  }

  const openChosen = () => chosen >= 0 && onOpen(data.trials[chosen]);
  canvas.onpointermove = (event) => choose(nearest(event));
  canvas.onpointerleave = canvas.onblur = () => choose(-1);
  canvas.onclick = (event) => {
    choose(nearest(event));
    openChosen();
  };
  canvas.onkeydown = (event) => {
    if (event.key === "Enter") openChosen();
    else if (event.key in KEYS) choose(Math.min(Math.max(chosen + KEYS[event.key], 0), places.length - 1));
    else return;
    event.preventDefault();
  };
  const watcher = new ResizeObserver(draw);
  watcher.observe(canvas);
  signal.addEventListener("abort", () => watcher.disconnect());
  addEventListener("themechange", draw, { signal });

  return {
    element: h("div", { class: "chart" }, canvas, cursor, tip),

    /** `baseline` is the default's time, `steps` are the best kernels in turn, and `seconds` the length of the axis. */
    show(next) {
      data = next;
      draw();
      canvas.ariaLabel = `Chart of ${count(data.trials.length, "trial")}. Arrow keys choose one, and Enter opens it.`;
    },
  };
}
