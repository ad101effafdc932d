// The best kernel for each operator, sizes and hardware, live.

import { here, withQuery } from "../lib/address.js";
import { h, update } from "../lib/dom.js";
import { duration } from "../lib/format.js";
import { filters } from "../parts/filters.js";
import { liveList } from "../parts/listing.js";
import { empty } from "../parts/states.js";
import { badge, hardware, heading, moment, named, pager, table } from "../parts/widgets.js";

const PAGE_KERNELS = 25;

const COLUMNS = [
  ["Operator", (kernel) => named(`#/kernels/${kernel.id}`, kernel), "lead"],
  ["State", (kernel) => badge(kernel.held ? "held" : "served")],
  ["Hardware", hardware],
  ["Artifact", (kernel) => h("code", {}, kernel.artifact.slice(0, 12))],
  ["Time", (kernel) => duration(kernel.seconds), "figure"],
  ["Found", (kernel) => moment(kernel.created_at), "figure muted"],
];

function listing({ items, next }, query) {
  if (items.length) return [table(COLUMNS, items, (kernel) => kernel.id), pager(query.cursor, next)];
  if (Object.keys(query).length) return empty("No kernel matches", "Try other filters.", ["#/kernels", "Show all kernels"]);
  return empty("No kernels yet", "A job's first kernel appears here within seconds of its start.", ["#/new", "New job"]);
}

export function kernelsPage(root, { query, signal }) {
  const links = h("nav", { class: "segments", "aria-label": "State" });
  const controls = filters(signal, links);
  const list = liveList(signal);
  const explanation = "What clients are served: the best for each operator, sizes and hardware. Open one for its history.";
  root.append(heading("Kernels", explanation), controls.element, list.element);

  function show(query) {
    const { held, name, target, cursor } = query;
    const link = (value, text) => h("a", { href: here({ held: value, cursor: null }), "aria-current": value === held && "true" }, text);
    controls.show(query);
    update(links, link(undefined, "all"), link("true", "held"));
    list.show(withQuery("ui/kernels", { held, name, target, cursor, limit: PAGE_KERNELS }), (page) => listing(page, query));
  }

  show(query);
  return show;
}
