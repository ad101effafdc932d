// Small pieces that several pages share.

import { here } from "../lib/address.js";
import { h, update } from "../lib/dom.js";
import { ago, count, sizeText } from "../lib/format.js";

const TONES = {
  good: ["succeeded", "measured", "served", "idle"],
  busy: ["running", "busy"],
  bad: ["failed", "wrong", "crashed", "revoked"],
  warn: ["timed out", "refused", "held"],
};

export function toneOf(word) {
  return Object.keys(TONES).find((tone) => TONES[tone].includes(word.replace("_", " "))) ?? "plain";
}

export function badge(word) {
  return h("span", { class: `badge ${toneOf(word)}` }, word.replace("_", " "));
}

export function heading(title, subtitle, ...actions) {
  const text = h("div", {}, h("h1", {}, title), subtitle && h("p", { class: "muted" }, subtitle));
  return h("header", { class: "heading" }, text, h("div", { class: "actions" }, actions));
}

export function card(title, explanation, ...content) {
  const head = h("header", {}, h("h2", {}, title), explanation && h("p", { class: "muted" }, explanation));
  return h("section", { class: "card", "aria-label": title }, head, content);
}

export function tile(label, value, note) {
  return h("div", { class: "tile" }, h("dt", {}, label), h("dd", {}, h("strong", {}, value), h("div", {}, note)));
}

export function bar(share, tone = "busy") {
  const width = `${(100 * Math.min(Math.max(share, 0), 1)).toFixed(1)}%`;
  return h("div", { class: `bar ${tone}`, "aria-hidden": "true" }, h("div", { style: { width } }));
}

export function field(label, control, hint) {
  return h("label", { class: "field" }, h("span", {}, label), control, hint && h("small", {}, hint));
}

/** Each option is its value and its text. */
export function select(attributes, options) {
  return h("select", attributes, options.map(([value, text]) => h("option", { value }, text)));
}

/** A column is `[title, cell, class]`. On a phone a row becomes a block, and each cell shows its title. */
export function table(columns, items, keyOf) {
  const row = (item) => columns.map(([title, cell, kind]) => h("td", { class: kind, "data-title": title }, cell(item)));
  return h(
    "table",
    {},
    h("thead", {}, h("tr", {}, columns.map(([title, , kind]) => h("th", { scope: "col", class: kind }, title)))),
    h("tbody", {}, items.map((item) => h("tr", { "data-key": keyOf(item) }, row(item)))),
  );
}

export function pager(cursor, next) {
  if (!cursor && !next) return null;
  return h(
    "nav",
    { class: "pager", "aria-label": "More" },
    cursor && h("a", { class: "button", href: here({ cursor: null }) }, "Newest"),
    next && h("a", { class: "button", href: here({ cursor: next }) }, "Older"),
  );
}

export function moment(text) {
  return h("time", { datetime: text, title: new Date(text).toLocaleString() }, ago(text));
}

export function refreshMoments() {
  for (const time of document.querySelectorAll("time")) update(time, ago(time.dateTime));
}

/** All of a key but its operator and its hardware. */
export function particulars(key) {
  const sizes = Object.entries(key.sizes).map(([name, size]) => `${name}=${sizeText(size)}`);
  const constants = key.constant.length ? [`constant ${key.constant.join(", ")}`] : [];
  const numerics = key.numerics === "default" ? [] : [`${key.numerics} numerics`];
  return h("div", { class: "particulars" }, [...sizes, ...constants, ...numerics].map((each) => h("span", {}, each)));
}

export function machine({ target, threads, chip }) {
  return [target.startsWith("cpu") && threads && count(threads, "thread"), chip].filter(Boolean).join(" · ");
}

export function hardware(key) {
  return [h("div", { class: "whole" }, key.target), h("small", {}, machine(key))];
}

export function named(href, key) {
  return [h("a", { class: "name", href }, key.name), particulars(key)];
}
