// The token, and what it allows. It is kept for this tab, or for this browser if the user asks.

const KEY = `loopwright.token ${location.pathname}`;
const SCOPES = ["read", "submit", "admin"];

export const session = {
  caller: null,
  token: sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY),

  keep(token, forGood) {
    this.token = token;
    (forGood ? localStorage : sessionStorage).setItem(KEY, token);
  },

  forget() {
    this.caller = this.token = null;
    sessionStorage.removeItem(KEY);
    localStorage.removeItem(KEY);
  },

  may(scope) {
    return SCOPES.indexOf(this.caller?.scope) >= SCOPES.indexOf(scope);
  },
};
