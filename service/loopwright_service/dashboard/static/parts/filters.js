// The filters above a list. They live in the address, so a filtered list can be linked to and gone back to.

import { here } from "../lib/address.js";
import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { debounced } from "../lib/timing.js";
import { select } from "./widgets.js";

/** `show(query)` brings the controls in line with the address. */
export function filters(signal, ...before) {
  const apply = () => location.replace(here({ name: name.value.trim(), target: target.value, cursor: null }));
  const label = "Operator's name";
  const oninput = debounced(200, signal, apply);
  const name = h("input", { type: "search", placeholder: "Operator", "aria-label": label, maxlength: 256, oninput });
  const target = select({ "aria-label": "Target", onchange: apply }, [["", "Any target"]]);
  const offer = (value) => [...target.options].some((each) => each.value === value) || target.add(new Option(value));
  // If this fails, the list below says why.
  get("ui/choices", signal).then(({ targets }) => targets.forEach(offer), () => {});

  function show(query) {
    if (name.value.trim() !== (query.name ?? "")) name.value = query.name ?? "";
    offer(query.target ?? "");
    target.value = query.target ?? "";
  }

  return { element: h("div", { class: "filters", role: "search" }, before, name, target), show };
}
