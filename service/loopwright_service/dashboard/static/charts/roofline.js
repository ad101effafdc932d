// A roofline: the fastest that a machine can go, against the operations that it gets to do for each byte.

import { svg } from "../lib/dom.js";
import { metric } from "../lib/format.js";
import { logScale } from "./scales.js";

const [WIDTH, HEIGHT] = [360, 240];
const [LEFT, RIGHT, TOP, BOTTOM] = [46, 352, 10, 200];

/** `rates` are operations a second, of the `best` kernel and perhaps of the `default` one. */
export function rooflineChart({ intensity, peak, rates, unit, label }) {
  const [flat, slope] = [peak.operations_per_second, peak.bytes_per_second];
  const ridge = flat / slope;
  const [least, most] = [Math.min(intensity, ridge / 4) / 3, Math.max(intensity, 5 * ridge) * 3];
  const known = Object.values(rates).filter(Boolean);
  const x = logScale(least, most, LEFT, RIGHT);
  const y = logScale(Math.min(least * slope, ...known) / 1.5, Math.max(flat, ...known) * 2.4, BOTTOM, TOP);
  const roof = [[LEFT, y(least * slope)], [x(ridge), y(flat)], [RIGHT, y(flat)]];
  const [[x0, y0], [x1, y1]] = roof;
  const along = `translate(${(x0 + x1) / 2} ${(y0 + y1) / 2}) rotate(${(Math.atan2(y1 - y0, x1 - x0) * 180) / Math.PI})`;
  const text = (attributes, content) => svg("text", { "text-anchor": "middle", ...attributes }, content);
  const dot = (name, r) => rates[name] && svg("circle", { class: name, cx: x(intensity), cy: y(rates[name]), r });
  return svg(
    "svg",
    { class: "roofline", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label },
    svg("polygon", { points: [...roof, [RIGHT, BOTTOM], [LEFT, BOTTOM]].join(" ") }),
    y.ticks(5).map((tick) => [
      svg("line", { x1: LEFT, x2: RIGHT, y1: y(tick), y2: y(tick) }),
      text({ x: LEFT - 6, y: y(tick) + 4, "text-anchor": "end" }, metric(tick, "")),
    ]),
    x.ticks(6).map((tick) => text({ x: x(tick), y: BOTTOM + 16 }, Number(tick.toPrecision(2)))),
    text({ x: (LEFT + RIGHT) / 2, y: HEIGHT - 5 }, "operations for each byte"),
    svg("polyline", { points: roof.join(" ") }),
    text({ class: "limit", transform: along, y: -8 }, metric(slope, "B/s")),
    text({ class: "limit", x: RIGHT, y: y(flat) - 9, "text-anchor": "end" }, metric(flat, unit)),
    svg("line", { class: "drop", x1: x(intensity), x2: x(intensity), y1: y(Math.min(flat, slope * intensity)), y2: BOTTOM }),
    dot("default", 4.5),
    dot("best", 6),
  );
}
