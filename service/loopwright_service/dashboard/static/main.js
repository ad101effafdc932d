// Finds out who calls, and shows the page that the address names.

import { get } from "./lib/api.js";
import { h } from "./lib/dom.js";
import { readAddress } from "./lib/address.js";
import { session } from "./lib/session.js";
import { empty, load } from "./parts/states.js";
import { refreshMoments } from "./parts/widgets.js";
import { jobPage } from "./pages/job/page.js";
import { jobsPage } from "./pages/jobs.js";
import { kernelPage } from "./pages/kernel.js";
import { kernelsPage } from "./pages/kernels.js";
import { newJobPage } from "./pages/new/page.js";
import { signInPage } from "./pages/sign-in.js";
import { workersPage } from "./pages/workers.js";

// A page fills `root` until `signal` is aborted. If it returns a function, that hears of changes to the query.
const PAGES = [
  [/^\/jobs$/, "Jobs", jobsPage],
  [/^\/jobs\/(\w+)$/, "Job", jobPage],
  [/^\/kernels$/, "Kernels", kernelsPage],
  [/^\/kernels\/(\d+)$/, "Kernel", kernelPage],
  [/^\/workers$/, "Workers", workersPage],
  [/^\/new$/, "New job", newJobPage],
  [/^/, "No such page", missingPage],
];

const main = document.querySelector("main");
const signOut = document.getElementById("sign-out");
let current = null;

function missingPage(root) {
  root.append(empty("There is no such page", "Check the address, or start again from the jobs.", ["#/jobs", "Jobs"]));
}

function open(title, page, { path = null, ...context } = {}) {
  current?.leaving.abort();
  const root = h("div", { class: "page" });
  main.replaceChildren(root);
  document.title = `${title} · Loopwright`;
  signOut.hidden = !session.caller?.has_token;
  current = { path, leaving: new AbortController() };
  current.onQuery = page(root, { ...context, signal: current.leaving.signal });
}

function route() {
  if (!session.caller) return;
  const { path, query } = readAddress();
  if (current.path === path && current.onQuery) return current.onQuery(query);
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = `#${path}`.startsWith(link.hash) ? "page" : null;
  }
  const [pattern, title, page] = PAGES.find(([each]) => each.test(path));
  if (current.path !== null) main.focus({ preventScroll: true });
  scrollTo(0, 0);
  open(title, page, { path, query, id: path.match(pattern)[1] });
}

function enter(caller) {
  session.caller = caller;
  route();
}

function askForToken(notice) {
  session.forget();
  open("Sign in", signInPage, { notice, onSignedIn: enter });
}

addEventListener("hashchange", route);
addEventListener("unauthorized", () => {
  askForToken(session.token && "That token no longer works. Sign in with another.");
});
setInterval(refreshMoments, 20_000);
signOut.onclick = () => askForToken();
document.getElementById("skip").onclick = () => main.focus();

if (document.documentElement.dataset.tokens === "on" && !session.token) askForToken();
else open("Loading", (root, { signal }) => void load(root, signal, () => get("ui/session", signal), enter));
