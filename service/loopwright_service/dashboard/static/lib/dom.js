// Making and updating elements. A string only ever becomes a text node or an attribute's value, never markup.

const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit"];

function nodes(children) {
  const shown = children.flat(Infinity).filter((child) => child || child === 0);
  return shown.map((child) => (child instanceof Node ? child : new Text(child)));
}

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  for (const node of nodes(children)) element.append(node);
  return element;
}

export function h(tag, attributes = {}, ...children) {
  return build(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * Make `parent` look as if it held these new children, keeping the nodes that it has. Focus, selected text, scrolling
 * and a click that is under way then survive a live update. Children with a `data-key` are matched by it.
 */
export function update(parent, ...children) {
  const wanted = nodes(children);
  const keyOf = (node) => node.dataset?.key;
  const keys = new Set(wanted.map(keyOf));
  const keyed = new Map();
  for (const child of [...parent.children].filter(keyOf)) {
    if (keys.has(keyOf(child))) keyed.set(keyOf(child), child);
    else child.remove();
  }
  let present = parent.firstChild;
  for (const node of wanted) {
    const isAlike = present?.nodeName === node.nodeName && !keyOf(present);
    const kept = keyOf(node) ? keyed.get(keyOf(node)) : isAlike ? present : null;
    if (kept) imitate(kept, node);
    if (kept && kept === present) present = present.nextSibling;
    else parent.insertBefore(kept ?? node, present);
  }
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function imitate(node, model) {
  if (node instanceof Text) {
    if (node.data !== model.data) node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name) && name !== "open") node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) === value) continue;
    if (name === "style") node.style.cssText = value; // The page's policy forbids the attribute.
    else node.setAttribute(name, value);
  }
  for (const name of HANDLERS) node[name] = model[name];
  update(node, ...model.childNodes);
}
