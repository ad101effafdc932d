// Operators, schedules, loop nests and Python, highlighted. They are alike enough to share one set of rules.

import { diff } from "../lib/diff.js";
import { h } from "../lib/dom.js";

const words = (list) => String.raw`(?<![\p{L}\p{N}_])(?:${list.replaceAll(" ", "|")})(?![\p{L}\p{N}_])`;
const RULES = {
  comment: "#.*",
  string: String.raw`"""[^]*?(?:"""|$)|'''[^]*?(?:'''|$)|"[^"\n]*"?|'[^'\n]*'?`,
  keyword: words("def return for in if elif else assert and or not import as pass True False produce allocate"),
  mode: words("parallel vectorized unrolled") + "(?= for)",
  type: words("b?f16 f32 f64 i8 u8 i16 u16 i32 u32 i64 bool size"),
  call: String.raw`[\p{L}_][\p{L}\p{N}_]*(?=\()`,
  number: String.raw`\d+\.?\d*(?:e[-+]?\d+)?`,
  plain: String.raw`[\p{L}_][\p{L}\p{N}_]*| +|[^]`,
};
const KINDS = Object.keys(RULES);
const TOKEN = new RegExp(KINDS.map((kind) => `(${RULES[kind]})`).join("|"), "gu");

/** For each line, its tokens as `[kind, text]`. */
export function tokenize(text) {
  const lines = [[]];
  for (const match of text.matchAll(TOKEN)) {
    const kind = KINDS[match.indexOf(match[0], 1) - 1];
    for (const [place, part] of match[0].split("\n").entries()) {
      if (place) lines.push([]);
      if (part) lines.at(-1).push([kind, part]);
    }
  }
  return lines;
}

/** `isMarked(place)` picks tokens to stand out. */
export function line(tokens, attributes = {}, isMarked = () => false) {
  const parts = tokens.map(([kind, text], place) => {
    const part = kind === "plain" ? text : h("span", { class: `token-${kind}` }, text);
    return isMarked(place) ? h("mark", {}, part) : part;
  });
  const element = h("span", { class: "line", ...attributes }, parts, "\n");
  element.normalize();
  return element;
}

function block(label, lines) {
  return h("pre", { class: "code", tabindex: 0, role: "group", "aria-label": label }, h("code", {}, lines));
}

function trimmed(text) {
  return text.replace(/^\ufeff/, "").replace(/\r\n?/g, "\n").trimEnd();
}

export function code(label, text) {
  return block(label, tokenize(trimmed(text)).map((tokens) => line(tokens)));
}

export function schedule(label, text) {
  return code(label, text.trim() ? text : "# No steps: the loops run as the operator is written.");
}

/** Where a line takes the place of one like it, the words that changed are marked too. */
export function codeDiff(label, before, after) {
  const split = (text) => (trimmed(text) ? trimmed(text).split("\n") : []);
  const steps = diff(split(before), split(after)).map(([sign, text]) => ({ sign, tokens: tokenize(text)[0] }));
  let unpaired = [];
  for (const step of steps) {
    if (step.sign === " ") unpaired = [];
    else if (step.sign === "-") unpaired.push(step);
    else unpaired.splice(0, unpaired.findIndex((old) => markChanges(old, step)) + 1);
  }
  return block(
    label,
    steps.map(({ sign, tokens, marks }) => line(tokens, { "data-sign": sign }, (place) => marks?.[place])),
  );
}

/** False, with nothing marked, unless the lines are mostly alike. */
function markChanges(removed, added) {
  const steps = diff(...[removed, added].map(({ tokens }) => tokens.map(([, text]) => text)));
  if (steps.filter(([sign]) => sign === " ").length < 0.7 * steps.length) return false;
  removed.marks = steps.filter(([sign]) => sign !== "+").map(([sign]) => sign === "-");
  added.marks = steps.filter(([sign]) => sign !== "-").map(([sign]) => sign === "+");
  return true;
}
