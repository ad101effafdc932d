// A text area with highlighting and a mark at the fault. Its own text is invisible, and lies over a coloured copy.

import { h, update } from "../../lib/dom.js";
import { line, tokenize } from "../../parts/code.js";

export function editor(attributes, onInput) {
  const copy = h("code");
  const area = h("textarea", { ...attributes, spellcheck: "false", autocapitalize: "off", wrap: "off" });
  let fault = null;

  function paint() {
    const lines = tokenize(area.value);
    const faultyLine = fault?.line && Math.min(fault.line, lines.length);
    update(
      copy,
      lines.map((tokens, place) => {
        if (place + 1 !== faultyLine) return line(tokens);
        let end = 0;
        const culprit = tokens.findIndex(([, text]) => (end += [...text].length) >= fault.column);
        return line(tokens, { class: "line faulty" }, (each) => each === culprit);
      }),
    );
    area.scrollTo(0, 0); // It has just grown to fit, and its frame does the scrolling.
  }

  area.oninput = () => {
    fault = null;
    paint();
    onInput();
  };
  // Tab keeps its usual meaning, so new lines are indented by themselves.
  area.onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    if (event.ctrlKey || event.metaKey) return area.form.requestSubmit();
    const before = area.value.slice(0, area.selectionStart).split("\n").at(-1);
    const indent = before.match(/^ */)[0] + (/[:([]\s*$/.test(before) ? "    " : "");
    document.execCommand("insertText", false, `\n${indent}`); // The one way that keeps the history for undo.
  };
  paint();

  return {
    element: h("div", { class: "editor" }, h("div", {}, h("pre", { class: "code", "aria-hidden": "true" }, copy), area)),

    get text() {
      return area.value;
    },

    set text(text) {
      area.value = text;
      area.oninput();
    },

    mark(place) {
      fault = place;
      area.ariaInvalid = String(Boolean(place));
      paint();
    },

    goTo({ line, column }) {
      const start = area.value.split("\n").slice(0, line - 1).reduce((sum, each) => sum + each.length + 1, 0);
      area.focus();
      area.setSelectionRange(start + column - 1, start + column - 1);
    },
  };
}
