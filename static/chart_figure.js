// Draws one <figure data-metric>, with its current value. The figure's other attributes:
//   data-unit       the unit of its values
//   data-names      names its lines, if `data-metric` lists several metrics; otherwise there is a line for each subject
//   data-total      the current value is the sum of the lines
//   data-stacked    draws stacked bars
//   data-optional   hides the figure while it has no value
//   data-objective  draws a horizontal line at this value, labelled `data-objective-name`
//   data-latency    adds this latency's percentiles over the whole span
import { cancelDrawing, drawSoon } from "./draw_queue.js";
import { element } from "./elements.js";
import { axisOf, CONFIG, colour, formatValue, layout } from "./plots.js";
import { zoomTo } from "./zoom.js";

const MORE_COLOURS = ["#cf5c8a", "#2597a6", "#a3873b", "#7f8b99"];
const CURRENT_STEPS = 2.5; // a value is current for this many of its line's steps
const MIN_CURRENT_MS = 90_000;
const MAX_BARS = 120;
const MAX_LEGEND_LENGTH = 64; // in characters; a longer legend would leave no room for the lines
const MAX_KEY_ITEMS = 16;
const RECENT_MS = 23 * 3_600_000;
const MAX_SPAN_WITH_SECONDS_MS = 300_000;

// Plotly interprets some HTML tags in text, and does not wrap long lines.
const escape = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
const wrapped = (text) => (text.slice(0, 240).match(/\S.{0,39}(?=\s|$)|\S{40}/g) ?? []).map(escape).join("<br>");
const isAlone = (values, index) => values[index - 1] == null && values[index + 1] == null;

// Clips a line to the shown span, keeping a point on either side so that the line reaches the edges.
function within({ times_ms: times, values, ...line }, shown, scale) {
  const isKept = (_, index) => (times[index + 1] ?? times[index]) >= shown.startMs && (times[index - 1] ?? times[index]) <= shown.endMs;
  return { ...line, times: times.filter(isKept), values: values.filter(isKept).map((value) => (value === null ? null : value * scale)) };
}

export const linesFor = (figure, lines) => figure.dataset.metric.split(" ").flatMap((metric) => lines.filter((line) => line.metric === metric));

function shownLines(figure, shown) {
  const { metric, names, unit } = figure.dataset;
  const colours = [...[1, 2, 3, 4].map((number) => colour(`--chart-${number}`)), ...MORE_COLOURS];
  return linesFor(figure, shown.lines).map((line, index) => {
    const place = names ? metric.split(" ").indexOf(line.metric) : index;
    const name = names?.split(",")[place] ?? (shown.labels.get(line.subject) ?? line.subject).replace(/^https?:\/\//, "");
    return { ...within(line, shown, unit === "GiB" ? 2 ** -30 : 1), name, colour: colours[place % colours.length] };
  });
}

// Leaves out the lines that have no value, and the parts of a stack that are always zero.
function worthDrawing(lines, { stacked }) {
  const known = lines.filter((line) => line.values.some((value) => value !== null));
  const nonZero = known.filter((line) => line.values.some(Boolean));
  return stacked !== undefined && nonZero.length ? nonZero : known;
}

// Returns the median time between a line's points.
function stepMs({ times }, shown) {
  const steps = times.slice(1).map((time, index) => time - times[index]).sort((first, second) => first - second);
  return steps[steps.length >> 1] ?? (shown.endMs - shown.startMs) / MAX_BARS;
}

// Returns the line's value at the end of the span, or null if the line stopped before that.
function currentValue(line, shown) {
  const index = line.values.findLastIndex((value, at) => value !== null && line.times[at] <= shown.endMs);
  const maxAgeMs = Math.max(CURRENT_STEPS * stepMs(line, shown), (CURRENT_STEPS * shown.requestedMs) / MAX_BARS, MIN_CURRENT_MS);
  return index >= 0 && shown.endMs - line.times[index] <= maxAgeMs ? line.values[index] : null;
}

function swatch(line) {
  const mark = element("i");
  mark.style.background = line.colour;
  return mark;
}

// Returns the items of a legend that is too long to go inside the chart.
function keyItems(lines) {
  const items = lines.slice(0, MAX_KEY_ITEMS).map((line) => element("span", {}, swatch(line), `${line.name} `));
  return lines.length > items.length ? [...items, element("span", {}, `and ${lines.length - items.length} more`)] : items;
}

// Returns the items that show the figure's current values. For named lines they are also the legend.
function currentItems(settings, lines, shown) {
  const { names, unit, objective, objectiveName } = settings;
  const named = (line) => element("span", {}, swatch(line), `${line.name} `, element("b", {}, formatValue(currentValue(line, shown), unit)), " ");
  const items = names ? lines.map(named) : [element("b", {}, describeCurrent(settings, lines, shown))];
  if (objective) items.push(element("span", { className: "muted" }, element("i", { className: "dashed" }), `${objectiveName} ${formatValue(Number(objective), unit)}`));
  return items;
}

function describeCurrent({ total, unit }, lines, shown) {
  const values = lines.map((line) => currentValue(line, shown)).filter((value) => value !== null);
  if (!values.length) return formatValue(null);
  if (total !== undefined) return formatValue(values.reduce((sum, value) => sum + value), unit) + (lines.length > 1 ? " in all" : "");
  return [...new Set([Math.min(...values), Math.max(...values)].map((value) => formatValue(value, unit)))].join(" to ");
}

function describeWholeSpan(name, latency) {
  const bounds = latency?.basis[name]?.bounds_ms;
  if (!bounds) return "";
  const describe = ([percentile, ms]) => `${percentile}\u00a0${bounds[percentile][1] === null ? ">\u00a0" : ""}${formatValue(ms, "ms")}`;
  return `Whole span: ${Object.entries(latency[`${name}_ms`]).map(describe).join(" · ")}`;
}

function describeRange(lines, unit) {
  const known = lines.flatMap((line) => line.values).filter((value) => value !== null);
  const figure = (pick) => formatValue(known.reduce((best, value) => pick(best, value)), unit);
  return `between ${figure(Math.min)} and ${figure(Math.max)}`;
}

function traceOf(line, axis, { stacked }, shown, hasName) {
  const y = line.values.map((value) => value && value / axis.size);
  const trace = { name: escape(line.name), x: line.times.map(shown.clock.toAxis), y, hovertemplate: `%{y:,.4~r} ${axis.unit}${hasName ? "" : "<extra></extra>"}` };
  if (stacked !== undefined) {
    // A point's time is the end of its step, and steps were longer while the interval was.
    const usualMs = stepMs(line, shown);
    const width = line.times.map((time, index) => (line.values[index - 1] == null ? usualMs : time - line.times[index - 1]));
    return { ...trace, type: "bar", width, offset: width.map((ms) => -ms), marker: { color: line.colour, opacity: 0.6, line: { width: 0 } } };
  }
  // A point between two gaps has no line to show it.
  const marker = { size: line.values.map((_, index) => (isAlone(line.values, index) ? 4 : 0)), line: { width: 0 } };
  // Markers cost an SVG element for every point, which freezes a page of long lines.
  const hasMarkers = marker.size.some((size, index) => size && line.values[index] !== null);
  return { ...trace, mode: hasMarkers ? "lines+markers" : "lines", line: { width: 1.5, color: line.colour }, marker };
}

// The ticks of a span within the last day need no date, which would take a row of its own.
function timeFormats({ startMs, endMs, clock }) {
  const hoverformat = `%b %-d, %H:%M:%S ${clock.zone}`.trim();
  if (startMs < Date.now() - RECENT_MS) return { hoverformat };
  return { hoverformat, tickformat: endMs - startMs <= MAX_SPAN_WITH_SECONDS_MS ? "%H:%M:%S" : "%H:%M" };
}

function objectiveTrace(value, shown) {
  return {
    showlegend: false,
    x: [shown.startMs, shown.endMs].map(shown.clock.toAxis),
    y: [value, value],
    mode: "lines",
    line: { width: 1, dash: "dash", color: colour("--text") },
    hoverinfo: "skip",
  };
}

// `marks` have `at_ms`, `text` and the `style` to draw them in. With `isRefresh`, a chart off the screen is redrawn later.
export function drawFigure(figure, shown, marks, { isRefresh }) {
  const settings = figure.dataset;
  const all = shownLines(figure, shown);
  const lines = worthDrawing(all, settings);
  if (!figure.querySelector(".plot")) {
    figure.append(element("p", { className: "current" }), element("div", { className: "plot" }), element("i", { className: "cursor", hidden: true }));
    figure.append(element("p", { className: "line-key muted" }));
    if (settings.latency) figure.append(element("p", { className: "whole-span muted" }));
  }
  const plot = figure.querySelector(".plot");
  figure.hidden = !lines.length && settings.optional !== undefined;
  figure.querySelector(".current").replaceChildren(...(lines.length ? currentItems(settings, lines, shown) : []));
  const needsLegend = all.length > 1 && !settings.names;
  const hasKey = needsLegend && lines.map((line) => line.name).join("").length > MAX_LEGEND_LENGTH;
  figure.querySelector(".line-key").replaceChildren(...(hasKey ? keyItems(lines) : []));
  if (!lines.length) {
    cancelDrawing(plot);
    Plotly.purge(plot);
    Object.assign(plot, { className: "plot blank", role: null, ariaLabel: null, textContent: "Nothing was recorded in this range." });
    return;
  }
  if (settings.latency) figure.querySelector(".whole-span").textContent = describeWholeSpan(settings.latency, shown.latency);
  if (!plot.data) Object.assign(plot, { className: "plot", role: "img", textContent: "" });
  plot.ariaLabel = `${figure.querySelector("figcaption").textContent}: ${describeRange(lines, settings.unit)}`;
  const options = { hasNames: all.length > 1, hasLegend: needsLegend && !hasKey };
  drawSoon(plot, () => drawPlot(plot, lines, settings, shown, marks, options), { isLazy: isRefresh && Boolean(plot.data) });
}

function drawPlot(plot, lines, settings, shown, marks, { hasNames, hasLegend }) {
  const isNew = !plot.data;
  const axis = axisOf(lines.flatMap((line) => line.values), settings.unit);
  const traces = lines.map((line) => traceOf(line, axis, settings, shown, hasNames));
  if (settings.objective) traces.push(objectiveTrace(settings.objective / axis.size, shown));
  const { toAxis, fromAxis } = shown.clock;
  const chartLayout = layout({
    // The URL holds the zoom, so Plotly must forget a drag and remember only which lines were hidden.
    xaxis: { range: [toAxis(shown.startMs), toAxis(shown.endMs)], nticks: 5, ...timeFormats(shown), uirevision: performance.now() },
    yaxis: { ticksuffix: axis.unit && ` ${axis.unit}`, nticks: 5 },
    uirevision: true,
    barmode: "stack",
    showlegend: hasLegend,
    shapes: marks.map(({ at_ms: at, style }) => ({
      type: "line", x0: toAxis(at), x1: toAxis(at), yref: "paper", y0: 0, y1: 1,
      line: { width: 1, dash: "dot", color: colour(style.colour) },
    })),
    annotations: marks.map(({ at_ms: at, style, text }) => ({
      x: toAxis(at), yref: "paper", y: 1, yanchor: "top", yshift: -16 * (style.row ?? 1), showarrow: false, bgcolor: colour("--panel"),
      text: style.sign, font: { color: colour(style.colour) }, hovertext: wrapped(text),
    })),
  });
  Plotly.react(plot, traces, chartLayout, { ...CONFIG, doubleClick: false, showAxisDragHandles: false });
  plot.fromAxis = fromAxis; // the handler below outlives this span
  if (!isNew) return;
  plot.on("plotly_doubleclick", () => zoomTo(null));
  plot.on("plotly_relayout", ({ "xaxis.range[0]": start, "xaxis.range[1]": end }) => {
    if (start && end) zoomTo({ startMs: plot.fromAxis(start), endMs: plot.fromAxis(end) });
  });
}
