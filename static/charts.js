// Draws each <figure data-metric> from the history that its container names. Plotly is loaded only where there is one.
import { CONFIG, colour, fromLocal, layout, local } from "./plots.js";
import { apiUrlWithSpan, zoomButtons, zoomed, zoomTo } from "./zoom.js";

const MIN_REFRESH_MS = 5000;
const MAX_REFRESH_MS = 60_000;
const REFRESHES_PER_SPAN = 240;
const COLOURS = ["#4a86cf", "#c97f10", "#2f9663", "#cf5c8a", "#8f73c9", "#2597a6", "#a3873b", "#7f8b99"];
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
const element = (name, properties) => Object.assign(document.createElement(name), properties);

let plotly = null;
let lastRequestMs = 0;
let requestCount = 0;
let shown = null; // the history on the screen, with the span that is drawn of it

// Refresh about as often as the lines move by a pixel or two.
const refreshMs = () => Math.min(Math.max(shown ? (shown.endMs - shown.startMs) / REFRESHES_PER_SPAN : 0, MIN_REFRESH_MS), MAX_REFRESH_MS);

export async function drawCharts() {
  const container = document.querySelector("[data-history]");
  if (!container || document.hidden || Date.now() - lastRequestMs < refreshMs()) return;
  lastRequestMs = Date.now();
  const [requestNumber, span] = [++requestCount, zoomed()];
  try {
    plotly ??= loadScript(container.dataset.plotly);
    const { history: url, marks } = container.dataset;
    const [history, incidents] = await Promise.all([read(url, span), marks && read(marks, span), plotly]);
    if (requestNumber !== requestCount) return;
    // A history that is shorter than the range fills the chart, instead of being a sliver at its edge.
    const startMs = Math.min(history.end_ms - 120_000, ...history.lines.flatMap((line) => line.times_ms.slice(0, 1)));
    shown = { lines: history.lines, marks: [...history.marks, ...(incidents?.items ?? [])], ...(span ?? { startMs, endMs: history.end_ms }) };
    drawShown();
  } catch (error) {
    console.warn("The charts were not refreshed:", error);
  }
}

async function read(url, span) {
  const response = await fetch(apiUrlWithSpan(url, span));
  if (!response.ok) throw new Error(`${url} returned ${response.status}`);
  return response.json();
}

function loadScript(src) {
  return new Promise((onload, reject) => {
    const onerror = () => {
      plotly = null;
      reject(new Error(`${src} did not load`));
    };
    document.head.append(element("script", { src, onload, onerror }));
  });
}

function drawShown() {
  const container = document.querySelector("[data-history]");
  if (!container || !shown) return;
  const marks = shown.marks.filter((mark) => mark.at_ms >= shown.startMs && mark.at_ms <= shown.endMs);
  describe(container, marks);
  for (const figure of container.querySelectorAll("figure")) draw(figure, marks);
}

function describe(container, marks) {
  if (!container.querySelector(".chart-bar")) {
    const buttons = element("div", { className: "zoom", role: "group", ariaLabel: "Zoom" });
    buttons.append(...zoomButtons(() => shown));
    container.prepend(element("div", { className: "chart-bar" }));
    container.firstChild.append(element("p", { className: "muted" }), buttons);
    container.addEventListener("pointermove", moveCursor);
    container.addEventListener("pointerleave", moveCursor);
  }
  const times = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });
  const span = zoomed() ? `Zoomed to ${times.formatRange(shown.startMs, shown.endMs)}` : "Drag across a chart to zoom them all";
  const key = new Set(marks.map(styleOf).map(({ sign, meaning }) => `${sign}\u00a0${meaning}`));
  container.querySelector(".chart-bar p").textContent = [span, ...key].join(" · ");
}

// Every chart shows the same span, so the same share of its width is the same moment.
function moveCursor({ currentTarget: container, target, clientX }) {
  const over = target.closest(".nsewdrag")?.getBoundingClientRect();
  for (const cursor of container.querySelectorAll(".cursor")) {
    const area = cursor.parentElement.querySelector(".nsewdrag")?.getBoundingClientRect();
    cursor.hidden = !over || !area || cursor.parentElement.contains(target);
    if (cursor.hidden) continue;
    const origin = cursor.parentElement.getBoundingClientRect();
    const left = area.left - origin.left + (area.width * (clientX - over.left)) / over.width;
    Object.assign(cursor.style, { left: `${left - 1}px`, top: `${area.top - origin.top}px`, height: `${area.height}px` });
  }
}

// Plotly interprets some HTML tags in text, and does not wrap long lines.
const escape = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const wrapped = (text) => (text.slice(0, 240).match(/\S.{0,39}(?=\s|$)|\S{40}/g) ?? []).map(escape).join("<br>");
const isAlone = (values, index) => values[index - 1] == null && values[index + 1] == null;

// Clips a line to the shown span, keeping a point on either side so that the line reaches the edges.
function within({ times_ms: times, values, ...line }, scale) {
  const isKept = (_, index) => (times[index + 1] ?? times[index]) >= shown.startMs && (times[index - 1] ?? times[index]) <= shown.endMs;
  return { ...line, times: times.filter(isKept), values: values.filter(isKept).map((value) => (value === null ? null : value * scale)) };
}

function summary(lines, unit) {
  const known = lines.flatMap((line) => line.values).filter((value) => value !== null);
  const figure = (pick) => known.reduce((best, value) => pick(best, value)).toLocaleString([], { maximumFractionDigits: 1 });
  return `between ${figure(Math.min)} and ${figure(Math.max)} ${unit}`;
}

function draw(figure, marks) {
  const { metric, unit } = figure.dataset;
  const all = shown.lines.filter((line) => line.metric === metric).map((line) => within(line, unit === "GiB" ? 2 ** -30 : 1));
  const lines = all.filter((line) => line.values.some((value) => value !== null));
  if (!figure.querySelector(".plot")) figure.append(element("div", { className: "plot" }), element("i", { className: "cursor", hidden: true }));
  const plot = figure.querySelector(".plot");
  if (!lines.length) {
    Plotly.purge(plot);
    Object.assign(plot, { className: "plot blank", role: null, ariaLabel: null, textContent: "Nothing was recorded in this range." });
    return;
  }
  const isNew = !plot.data;
  if (isNew) Object.assign(plot, { className: "plot", role: "img", textContent: "" });
  plot.ariaLabel = `${figure.querySelector("figcaption").textContent}: ${summary(lines, unit)}`;

  const traces = lines.map((line) => ({
    name: escape(line.subject.replace(/^https?:\/\//, "")),
    x: line.times.map(local),
    y: line.values,
    mode: "lines+markers",
    line: { width: 1.5, color: COLOURS[all.indexOf(line) % COLOURS.length] },
    // A point between two gaps has no line to show it.
    marker: { size: line.values.map((_, index) => (isAlone(line.values, index) ? 4 : 0)), line: { width: 0 } },
    hovertemplate: `%{y:,.1f} ${unit}${lines.length > 1 ? "" : "<extra></extra>"}`,
  }));
  const chartLayout = layout({
    // The URL holds the zoom, so Plotly must forget a drag and remember only which lines were hidden.
    xaxis: { range: [local(shown.startMs), local(shown.endMs)], nticks: 5, uirevision: performance.now() },
    yaxis: { ticksuffix: unit && ` ${unit}`, nticks: 5 },
    uirevision: true,
    showlegend: all.length > 1,
    shapes: marks.map((mark) => ({
      type: "line", x0: local(mark.at_ms), x1: local(mark.at_ms), yref: "paper", y0: 0, y1: 1,
      line: { width: 1, dash: "dot", color: colour(styleOf(mark).colour) },
    })),
    annotations: marks.map((mark) => ({
      x: local(mark.at_ms), yref: "paper", y: 1, yanchor: "top", yshift: -16 * (styleOf(mark).row ?? 1), showarrow: false, bgcolor: colour("--panel"),
      text: styleOf(mark).sign, font: { color: colour(styleOf(mark).colour) }, hovertext: wrapped(mark.text),
    })),
  });
  Plotly.react(plot, traces, chartLayout, { ...CONFIG, doubleClick: false, showAxisDragHandles: false });
  if (!isNew) return;
  plot.on("plotly_doubleclick", () => zoomTo(null));
  plot.on("plotly_relayout", ({ "xaxis.range[0]": start, "xaxis.range[1]": end }) => {
    if (start && end) zoomTo({ startMs: fromLocal(start), endMs: fromLocal(end) });
  });
}

document.addEventListener("visibilitychange", drawCharts);
document.addEventListener("themechange", drawShown);
document.addEventListener("zoom", () => {
  lastRequestMs = 0;
  drawCharts();
});
