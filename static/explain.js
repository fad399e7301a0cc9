// Explains why the span that the charts are zoomed to was slow. A form selects a span without dragging.
import { element } from "./elements.js";
import { formatValue, fromLocal, local } from "./plots.js";
import { apiUrlWithSpan, describeSpan, zoomed, zoomTo } from "./zoom.js";

const PHASES = { queue: "Queue", prefill: "Prefill", decode: "Decode", kv_transfer: "KV transfer" };
const CODE_SPAN = /(`[^`]+`|(?<!\S)--[a-z][\w=-]*)/; // as in the `prose` template filter

let requestCount = 0;

// Adds the form to the charts' bar, and the explanation's panel, which charts.css places under the first row of charts.
export function addExplainControls(bar, url) {
  const field = (text, name) => element("label", {}, text, element("input", { type: "datetime-local", name, step: 1, required: true }));
  const form = element("form", { className: "span", ariaLabel: "Explain a span" }, field("From", "start"), field("to", "end"), element("button", { className: "primary" }, "Explain"));
  const panel = element("section", { className: "panel explanation", ariaLabel: "Explanation", ariaLive: "polite", tabIndex: -1, hidden: true });
  panel.dataset.url = url;
  form.oninput = () => {
    form.dataset.edited = "";
    form.elements.end.setCustomValidity("");
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    const [startMs, endMs] = ["start", "end"].map((name) => timeIn(form.elements[name]));
    if (!(startMs > 0 && startMs < endMs)) {
      form.elements.end.setCustomValidity("The end must be after the start.");
      return form.reportValidity();
    }
    if (!zoomTo({ startMs, endMs })) explainZoom();
    panel.focus();
  };
  bar.append(form);
  // A drag on a chart far down the page puts its explanation out of sight, so a floating button leads to it.
  const shortcut = element("button", { type: "button", className: "primary to-explanation", hidden: true, onclick: () => panel.focus() }, "↑ See this span's explanation");
  new IntersectionObserver((entries) => (shortcut.hidden = entries.at(-1).boundingClientRect.bottom >= 0)).observe(panel);
  bar.after(panel, shortcut);
  explainZoom();
}

// Fills the form with the span on the screen, unless someone is typing in it.
export function showSpanInForm({ startMs, endMs }) {
  const form = document.querySelector("form.span");
  if (!form || "edited" in form.dataset || form.querySelector("input:focus")) return;
  for (const [input, ms] of [[form.elements.start, startMs], [form.elements.end, endMs]]) {
    input.value = local(ms).slice(0, 19);
    input.filled = { text: input.value, ms };
  }
}

// A time that was not edited keeps its meaning, even in the hour that repeats when daylight saving time ends.
const timeIn = ({ value, filled }) => (value === filled?.text ? filled.ms : fromLocal(value));

async function explainZoom() {
  const [panel, span, requestNumber] = [document.querySelector(".explanation"), zoomed(), ++requestCount];
  if (!panel) return;
  delete document.querySelector("form.span").dataset.edited;
  panel.hidden = !span;
  if (!span) return;
  const heading = element("h3", {}, "Was it slow, and why? ", element("span", { className: "muted" }, describeSpan(span)));
  panel.replaceChildren(heading, element("p", { className: "muted" }, "Comparing this span with the time before it…"));
  const content = await read(apiUrlWithSpan(panel.dataset.url, span)).then(contentOf, (error) => [
    element("p", { className: "problem" }, `This span could not be explained: ${error.message}.`),
  ]);
  if (requestNumber === requestCount) panel.replaceChildren(heading, ...content);
}

async function read(url) {
  const response = await fetch(url);
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({}));
  throw new Error(body.detail ?? `gpulse returned status ${response.status}`);
}

const prose = (text) => text.split(CODE_SPAN).map((part, index) => (index % 2 ? element("code", {}, part.replaceAll("`", "")) : part));

function contentOf({ summary, causes, phases, baseline_start: start, baseline_end: end }) {
  const baseline = start && describeSpan({ startMs: Date.parse(start), endMs: Date.parse(end) });
  return [
    element("p", { className: "verdict" }, ...prose(summary)),
    causes.length > 0 && element("ol", { className: "causes" }, ...causes.map(causeItem)),
    phases.length > 0 && element("dl", { className: "stats" }, ...phases.map(phaseItem)),
    baseline && element("p", { className: "muted" }, `Compared with ${baseline}.`),
  ].filter(Boolean);
}

function causeItem({ cause, summary, evidence, fix, share_percent: share }) {
  const size = share > 0 && cause !== "unknown" ? ` ${Math.round(share)}% of the slowdown` : "";
  return element(
    "li",
    {},
    element("p", {}, element("b", {}, ...prose(summary)), " ", element("span", { className: "tag" }, cause), element("span", { className: "muted" }, size)),
    element("p", { className: "change" }, element("b", {}, "What to change: "), ...prose(fix)),
    element("ul", { className: "evidence" }, ...evidence.map((line) => element("li", {}, ...prose(line)))),
  );
}

function phaseItem({ phase, before_ms: before, during_ms: during }) {
  return element("div", {}, element("dt", {}, `${PHASES[phase] ?? phase}, mean`), element("dd", {}, `${formatValue(before, "ms")} → ${formatValue(during, "ms")}`));
}

document.addEventListener("zoom", explainZoom);
