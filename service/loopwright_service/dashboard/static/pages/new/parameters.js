// The fields that depend on the operator: its sizes, and which inputs are constant.

import { h, update } from "../../lib/dom.js";

/** What was typed is remembered by name, so it survives an edit of the text that hides its field for a moment. */
export function parameters(onInput) {
  const element = h("div", { class: "stack" });
  const sizes = new Map();
  const constant = new Set();

  function sizeField(name, fallback, error) {
    const oninput = ({ target }) => onInput(sizes.set(name, target.value));
    const attributes = { name, value: sizes.get(name), placeholder: fallback, required: fallback === null, oninput };
    const input = h("input", { ...attributes, autocomplete: "off", "aria-invalid": error && "true" });
    return h("label", { class: "field", "data-key": name }, h("code", {}, name), input);
  }

  function constantField({ name }) {
    const onchange = ({ target }) => onInput(target.checked ? constant.add(name) : constant.delete(name));
    const input = h("input", { type: "checkbox", checked: constant.has(name), onchange });
    return h("label", { class: "check", "data-key": name }, input, h("code", {}, name));
  }

  function group(title, hint, kind, fields) {
    const content = [h("legend", {}, title), h("div", { class: kind }, fields), h("small", {}, hint)];
    return fields.length > 0 && h("fieldset", { "data-key": title }, content);
  }

  function show(operator, errors) {
    const sizeFields = Object.entries(operator.sizes).map(([name, fallback]) => {
      return sizeField(name, fallback, Object.hasOwn(errors, name));
    });
    update(
      element,
      group("Sizes", "A number such as 256, or a range such as 1..512 for one kernel that serves them all.", "sizes", sizeFields),
      group("Constant inputs", "Those that stay the same from call to call, such as weights. They may be repacked once.", "row", operator.inputs.map(constantField)),
    );
  }

  update(element, h("p", { class: "muted" }, "The operator's sizes appear here once its text can be read."));
  return { element, sizes, constant, show };
}
