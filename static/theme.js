// Sets the theme before the first paint, which is why it is not a module. The system's applies until the switch is used.
{
  const system = matchMedia("(prefers-color-scheme: dark)");
  const systemTheme = () => (system.matches ? "dark" : "light");
  const root = document.documentElement;
  const KEY = "gpulse-theme";

  // A browser that blocks storage throws, and then keeps a choice only until the next page.
  const withStorage = (use) => {
    try {
      return use(localStorage);
    } catch {
      return null;
    }
  };
  const wanted = () => withStorage((storage) => storage.getItem(KEY)) ?? systemTheme();
  const show = (theme) => {
    const hasChanged = root.dataset.theme !== theme;
    root.dataset.theme = theme;
    document.getElementById("theme")?.setAttribute("aria-pressed", theme === "dark");
    if (hasChanged) document.dispatchEvent(new Event("themechange"));
  };
  const follow = () => show(wanted());

  follow();
  system.addEventListener("change", follow);
  addEventListener("storage", follow);
  addEventListener("pageshow", follow);
  document.addEventListener("DOMContentLoaded", follow);
  document.addEventListener("click", ({ target }) => {
    if (!target.closest("#theme")) return;
    const theme = root.dataset.theme === "dark" ? "light" : "dark";
    // Switching back to the system's theme follows the system again.
    withStorage((storage) => (theme === systemTheme() ? storage.removeItem(KEY) : storage.setItem(KEY, theme)));
    show(theme);
  });
}
