// Numbers and times, as people read them.

const REQUIRED_GAIN = 0.03; // A smaller difference does not decide a race, so it is noise.

function scaled(value, units) {
  const rounded = Number(value.toPrecision(3));
  const [size, unit] = units.find(([each]) => rounded >= each) ?? units.at(-1);
  return `${Number((rounded / size).toPrecision(3))}\u00a0${unit}`;
}

/** Of one call. */
export function duration(seconds) {
  return scaled(seconds, [[1, "s"], [1e-3, "ms"], [1e-6, "µs"], [1e-9, "ns"]]);
}

/** Of a job, or a wait. */
export function span(seconds) {
  if (seconds < 120) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))}\u00a0s`;
  if (seconds < 7200) return `${Number((seconds / 60).toFixed(seconds < 600 ? 1 : 0))}\u00a0min`;
  return seconds < 172_800 ? `${Number((seconds / 3600).toFixed(1))}\u00a0h` : `${Math.round(seconds / 86_400)}\u00a0days`;
}

export function ago(text) {
  const date = new Date(text);
  const seconds = (Date.now() - date) / 1000;
  if (seconds < 60) return "just now";
  if (seconds < 600) return `${Math.floor(seconds / 60)}\u00a0min ago`;
  return seconds < 172_800 ? `${span(seconds)} ago` : date.toLocaleDateString();
}

export function metric(value, unit) {
  return scaled(value, [[1e15, "P"], [1e12, "T"], [1e9, "G"], [1e6, "M"], [1e3, "k"], [1, ""]]) + unit;
}

export function number(value) {
  return value.toLocaleString("en");
}

export function count(value, noun) {
  return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}

export function percent(share) {
  return share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`;
}

export function times(factor) {
  return `${factor < 100 ? factor.toFixed(factor < 10 ? 2 : 1) : number(Math.round(factor))}×`;
}

export function isGain(factor) {
  return 1 / factor <= 1 - REQUIRED_GAIN;
}

/** A time that is this multiple of another. */
export function compared(ratio) {
  return isGain(1 / ratio) ? `${times(1 / ratio)} faster` : isGain(ratio) ? `${times(ratio)} slower` : "about the same";
}

export function sizeText(size) {
  return typeof size === "number" ? `${size}` : `${size.min}..${size.max}`;
}

/** The service's messages are clauses. */
export function sentence(text) {
  return text.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase()).replace(/(?<=[\w`)'])$/, ".");
}
