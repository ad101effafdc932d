// A field for a length of time to tune.

import { h } from "../lib/dom.js";
import { field } from "./widgets.js";

const UNITS = { "": 1, s: 1, m: 60, min: 60, h: 3600 };
const MOST_SECONDS = 24 * 3600;

export function budgetField(label, value) {
  function seconds() {
    const [, amount, unit] = input.value.toLowerCase().match(/^\s*(\d+\.?\d*|\.\d+)\s*(s|min|m|h|)\s*$/) ?? [];
    return amount * UNITS[unit];
  }

  function validate() {
    const isSound = seconds() > 0 && seconds() <= MOST_SECONDS;
    input.setCustomValidity(isSound ? "" : "Give a time such as 30s, 5m or 1h, above zero and up to 24h.");
  }

  const input = h("input", { value, required: true, autocomplete: "off", oninput: validate });
  return { element: field(label, input, "Such as 30s, 5m or 1h."), seconds };
}
