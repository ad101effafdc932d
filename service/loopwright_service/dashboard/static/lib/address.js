// Where the user is. It all lies after the `#`, so the pages work under any prefix with no help from a proxy.

export function readAddress() {
  const [, path, query] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  return { path: path.replace(/\/$/, "") || "/jobs", query: Object.fromEntries(new URLSearchParams(query)) };
}

/** Leaves out what is empty. */
export function withQuery(path, query) {
  const text = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return text ? `${path}?${text}` : path;
}

/** A link to this page, with these changes to its query. */
export function here(changes) {
  const { path, query } = readAddress();
  return `#${withQuery(path, { ...query, ...changes })}`;
}
