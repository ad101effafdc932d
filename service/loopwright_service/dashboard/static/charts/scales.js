// From values to pixels, with round numbers to label them.

export function linearScale(low, high, from, to) {
  const scale = (value) => from + ((value - low) / (high - low)) * (to - from);
  scale.ticks = (most) => {
    const rough = (high - low) / most;
    const unit = 10 ** Math.floor(Math.log10(rough));
    const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
    const first = Math.ceil(low / step);
    return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, place) => (first + place) * step);
  };
  return scale;
}

export function logScale(low, high, from, to) {
  const exponent = linearScale(Math.log10(low), Math.log10(high), from, to);
  const scale = (value) => exponent(Math.log10(value));
  scale.ticks = (most) => {
    if (high / low < 4) return linearScale(low, high, from, to).ticks(most);
    const first = Math.floor(Math.log10(low));
    const decades = Array.from({ length: Math.ceil(Math.log10(high)) - first + 1 }, (_, place) => 10 ** (first + place));
    const within = (factors) => decades.flatMap((each) => factors.map((factor) => factor * each)).filter((each) => each >= low && each <= high);
    const ticks = [[1, 1.5, 2, 3, 5, 7], [1, 2, 5], [1, 3]].map(within).find((each) => each.length <= most) ?? within([1]);
    return ticks.filter((_, place) => place % Math.ceil(ticks.length / most) === 0);
  };
  return scale;
}
