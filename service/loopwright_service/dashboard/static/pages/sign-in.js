// Asking for a token.

import { ServiceError, request } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { session } from "../lib/session.js";
import { acting, notice as say, prose } from "../parts/states.js";
import { field } from "../parts/widgets.js";

export function signInPage(root, { notice, onSignedIn }) {
  const secret = h("input", { type: "password", required: true, autocomplete: "off", placeholder: "lw_…" });
  const forGood = h("input", { type: "checkbox" });
  const trouble = h("div", {}, notice && say("warn", notice));

  async function signIn() {
    const token = secret.value.trim();
    if (!/^[!-~]+$/.test(token)) throw new ServiceError(401, "that is no token: one starts with lw_, and has no spaces");
    const caller = await (await request("ui/session", { token })).json();
    session.keep(token, forGood.checked);
    onSignedIn(caller);
  }

  root.append(
    h(
      "form",
      { class: "card stack sign-in", onsubmit: acting(trouble, signIn) },
      h("h1", {}, "Sign in"),
      h("p", { class: "muted" }, prose("Whoever runs this service can make you a token: `loopwright token create NAME`")),
      field("Token", secret),
      h("label", { class: "check" }, forGood, "Stay signed in on this device"),
      trouble,
      h("button", { class: "button primary" }, "Sign in"),
    ),
  );
  secret.focus();
}
