// Light or dark: the system's choice, until the user makes another. A plain script, so that it runs before any paint.
{
  const KEY = "loopwright.theme";
  const system = matchMedia("(prefers-color-scheme: dark)");
  const wanted = () => localStorage.getItem(KEY) ?? (system.matches ? "dark" : "light");
  const other = () => (wanted() === "dark" ? "light" : "dark");

  const apply = () => {
    document.documentElement.dataset.theme = wanted();
    document.getElementById("theme")?.replaceChildren(other() === "dark" ? "Dark theme" : "Light theme");
    dispatchEvent(new Event("themechange"));
  };

  apply();
  system.addEventListener("change", apply);
  addEventListener("DOMContentLoaded", () => {
    apply();
    document.getElementById("theme").onclick = () => {
      localStorage.setItem(KEY, other());
      apply();
    };
  });
}
