// The difference between two lists, by their longest common subsequence.

/** Each item as `[sign, item]`, where the sign is " ", "-" for only in `before`, or "+". */
export function diff(before, after) {
  const common = Array.from({ length: before.length + 1 }, () => new Uint32Array(after.length + 1));
  for (let i = before.length - 1; i >= 0; i--) {
    for (let j = after.length - 1; j >= 0; j--) {
      common[i][j] = before[i] === after[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
    }
  }
  const steps = [];
  for (let i = 0, j = 0; i < before.length || j < after.length; ) {
    if (before[i] === after[j]) {
      steps.push([" ", before[i++]]);
      j++;
    } else if (j === after.length || (i < before.length && common[i + 1][j] >= common[i][j + 1])) {
      steps.push(["-", before[i++]]);
    } else {
      steps.push(["+", after[j++]]);
    }
  }
  return steps;
}
