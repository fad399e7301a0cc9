// Starts Swagger UI, which api_docs.html has loaded, and keeps it in the page's theme.
const holder = document.getElementById("api-docs");
const root = document.documentElement;
const followTheme = () => root.classList.toggle("dark-mode", root.dataset.theme === "dark");

followTheme();
document.addEventListener("themechange", followTheme);
window.SwaggerUIBundle({
  domNode: holder,
  url: holder.dataset.schema,
  validatorUrl: null,
  deepLinking: true,
  defaultModelsExpandDepth: -1,
  tagsSorter: "alpha",
  syntaxHighlight: false,
  requestInterceptor(request) {
    // Only gpulse itself is given the token that goes with the session's cookie.
    if (new URL(request.url, location.href).origin === location.origin) request.headers["X-CSRFToken"] = holder.dataset.csrf;
    return request;
  },
});
