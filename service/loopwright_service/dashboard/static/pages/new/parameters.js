// The fields that depend on the operator: its sizes, which inputs are constant, and the values to test them with.

import { h, update } from "../../lib/dom.js";

const HINTS = {
  sizes: "A number such as 256, or a range such as 1..512 for one kernel that serves them all.",
  constant: "Those that stay the same from call to call, such as weights. They may be repacked once.",
  ranges: "Candidates are checked on random inputs. If only some values make sense, give their range, such as 0.1..10.",
};

/** What was typed is remembered by name, so it survives an edit of the text that hides its field for a moment. */
export function parameters(onInput) {
  const element = h("div", { class: "stack" });
  const [sizes, ranges, constant] = [new Map(), new Map(), new Set()];

  function constantField({ name }) {
    const onchange = ({ target }) => onInput(target.checked ? constant.add(name) : constant.delete(name));
    const input = h("input", { type: "checkbox", checked: constant.has(name), onchange });
    return h("label", { class: "check", "data-key": name }, input, h("code", {}, name));
  }

  function show({ operator, scalars, field_errors: errors }) {
    function textField(values, name, attributes) {
      const oninput = ({ target }) => onInput(values.set(name, target.value));
      const state = { value: values.get(name), "aria-invalid": Object.hasOwn(errors, name) && "true" };
      const input = h("input", { ...attributes, ...state, autocomplete: "off", oninput });
      return h("label", { class: "field", "data-key": name }, h("code", {}, name), input);
    }

    function group([frame, head], title, hint, kind, fields, open = false) {
      const content = [h(head, {}, title), h("div", { class: kind }, fields), h("small", {}, hint)];
      return fields.length > 0 && h(frame, { "data-key": title, open }, content);
    }

    const sizeFields = Object.entries(operator.sizes).map(([name, fallback]) =>
      textField(sizes, name, { placeholder: fallback, required: fallback === null }),
    );
    const names = [...operator.inputs.map((input) => input.name), ...scalars];
    const rangeFields = names.map((name) => textField(ranges, name, { placeholder: "any" }));
    const hasRanges = names.some((name) => ranges.get(name));
    update(
      element,
      group(["fieldset", "legend"], "Sizes", HINTS.sizes, "sizes", sizeFields),
      group(["fieldset", "legend"], "Constant inputs", HINTS.constant, "row", operator.inputs.map(constantField)),
      group(["details", "summary"], "Ranges of test values", HINTS.ranges, "sizes", rangeFields, hasRanges),
    );
  }

  update(element, h("p", { class: "muted" }, "The operator's sizes appear here once its text can be read."));
  return { element, sizes, ranges, constant, show };
}
