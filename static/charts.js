// Draws the page's charts from the history that its `data-history` names. Plotly is loaded only on such a page.
import { drawFigure, linesFor } from "./chart_figure.js";
import { scrollToCharts } from "./chart_links.js";
import { element } from "./elements.js";
import { addExplainControls, showSpanInForm } from "./explain.js";
import { axisClock, loadPlotly } from "./plots.js";
import { apiUrlWithSpan, describeSpan, zoomButtons, zoomed } from "./zoom.js";

const MIN_REFRESH_MS = 5000;
const MAX_REFRESH_MS = 60_000;
const REFRESHES_PER_SPAN = 240;
// Incidents have the top row to themselves, since one often opens at the moment of a restart.
const MARKS = {
  opened: { sign: "▲", meaning: "incident opened", colour: "--bad", row: 0 },
  resolved: { sign: "✓", meaning: "resolved", colour: "--good", row: 0 },
  restart: { sign: "↻", meaning: "restart" },
  event: { sign: "◆", meaning: "event", colour: "--warn" },
  benchmark: { sign: "▶", meaning: "benchmark" },
  began: { sign: "▶", meaning: "began" },
  ended: { sign: "■", meaning: "ended" },
};
const styleOf = (mark) => ({ colour: "--muted", ...(MARKS[mark.kind] ?? { sign: "✎", meaning: "change" }) });

let lastRequestMs = 0;
let requestCount = 0;
let shown = null; // the history on the screen, with the span that is drawn of it

// Refresh about as often as the lines move by a pixel or two.
const refreshMs = () => Math.min(Math.max(shown ? (shown.endMs - shown.startMs) / REFRESHES_PER_SPAN : 0, MIN_REFRESH_MS), MAX_REFRESH_MS);

export async function drawCharts() {
  const container = document.querySelector("[data-history]");
  // A live update has replaced some of the figures.
  if (shown && document.querySelector("figure[data-metric]:not(:has(.plot))")) drawShown();
  if (!container || document.hidden || Date.now() - lastRequestMs < refreshMs()) return;
  lastRequestMs = Date.now();
  const [requestNumber, span] = [++requestCount, zoomed()];
  try {
    const plotly = loadPlotly(container.dataset.plotly);
    const { history: url, marks } = container.dataset;
    const [history, incidents] = await Promise.all([read(url, span), marks && read(marks, span), plotly]);
    if (requestNumber !== requestCount) return;
    // A history that is shorter than the range fills the chart, instead of being a sliver at its edge.
    const leading = [...container.querySelectorAll("figure")].flatMap((figure) => linesFor(figure, history.lines));
    const startMs = Math.min(history.end_ms - 120_000, ...leading.flatMap((line) => line.times_ms.slice(0, 1)));
    const isRefresh = shown?.query === location.search;
    shown = {
      query: location.search,
      lines: history.lines,
      latency: history.latency,
      labels: new Map(Object.entries(history.labels ?? {})),
      marks: [...history.marks, ...(incidents?.items ?? [])].map((mark) => ({ ...mark, style: styleOf(mark) })),
      requestedMs: history.end_ms - history.start_ms,
      ...(span ?? { startMs, endMs: history.end_ms }),
    };
    shown.clock = axisClock(shown);
    drawShown({ isRefresh });
    scrollToCharts({ isDrawn: true });
  } catch (error) {
    console.warn("The charts were not refreshed:", error);
  }
}

async function read(url, span) {
  const response = await fetch(apiUrlWithSpan(url, span));
  if (!response.ok) throw new Error(`${url} returned ${response.status}`);
  return response.json();
}

function drawShown({ isRefresh = false } = {}) {
  const container = document.querySelector("[data-history]");
  if (!container || !shown) return;
  const marks = shown.marks.filter((mark) => mark.at_ms >= shown.startMs && mark.at_ms <= shown.endMs);
  describe(container, marks);
  for (const figure of document.querySelectorAll("figure[data-metric]")) drawFigure(figure, shown, marks, { isRefresh });
}

function describe(container, marks) {
  if (!container.querySelector(".chart-bar")) {
    const buttons = element("div", { className: "zoom", role: "group", ariaLabel: "Zoom" });
    buttons.append(...zoomButtons(() => shown));
    container.prepend(element("div", { className: "chart-bar" }, element("p", { className: "muted" }), buttons));
    if (container.dataset.explain) addExplainControls(container.firstChild, container.dataset.explain);
  }
  showSpanInForm(shown);
  container.querySelector(".chart-bar").classList.toggle("zoomed", Boolean(zoomed()));
  const hint = `Drag across a chart to zoom them all${container.dataset.explain ? " and explain that span" : ""}`;
  const span = zoomed() ? `Zoomed to ${describeSpan(shown)}` : hint;
  const key = new Set(marks.map(({ style }) => `${style.sign}\u00a0${style.meaning}`));
  const zone = shown.clock.zone ? [`The clocks changed in this span, so all of it is drawn in ${shown.clock.zone}`] : [];
  container.querySelector(".chart-bar p").textContent = [span, ...zone, ...key].join(" · ");
}

// Every chart shows the same span, so the same share of its width is the same moment.
function moveCursor({ target, clientX }) {
  const over = target.closest?.(".nsewdrag")?.getBoundingClientRect();
  for (const cursor of document.querySelectorAll(".cursor")) {
    const area = over && cursor.parentElement.querySelector(".nsewdrag")?.getBoundingClientRect();
    cursor.hidden = !area || cursor.parentElement.contains(target);
    if (cursor.hidden) continue;
    const origin = cursor.parentElement.getBoundingClientRect();
    const left = area.left - origin.left + (area.width * (clientX - over.left)) / over.width;
    Object.assign(cursor.style, { left: `${left - 1}px`, top: `${area.top - origin.top}px`, height: `${area.height}px` });
  }
}

document.addEventListener("pointermove", moveCursor);
document.addEventListener("visibilitychange", drawCharts);
document.addEventListener("themechange", () => drawShown());
document.addEventListener("zoom", () => {
  lastRequestMs = 0;
  drawCharts();
});
