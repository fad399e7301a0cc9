// What all Plotly charts share: the library, colours of the theme, axes, local times and figures.
import { element } from "./elements.js";

export const CONFIG = { displayModeBar: false, responsive: true, showTips: false };
export const colour = (name) => getComputedStyle(document.body).getPropertyValue(name);

// Plotly has no time zones, so times are passed to it as local clock readings.
const offsetMs = (ms) => new Date(ms).getTimezoneOffset() * 60_000;
const reading = (ms, offset) => new Date(ms - offset).toISOString().slice(0, -1);
export const local = (ms) => reading(ms, offsetMs(ms));
export const fromLocal = (text) => new Date(text).getTime();

const ZONE_NAMES = new Intl.DateTimeFormat("en-US", { timeZoneName: "short" });
const OFFSET_SAMPLES = 12;

// Returns the clock of a time axis. It keeps the UTC offset of the span's end, so that no hour repeats or is skipped.
// `zone` names that offset if the local clocks had another one during the span.
export function axisClock({ startMs, endMs }) {
  const offset = offsetMs(endMs);
  const samples = Array.from({ length: OFFSET_SAMPLES }, (_, index) => startMs + (index * (endMs - startMs)) / OFFSET_SAMPLES);
  return {
    toAxis: (ms) => reading(ms, offset),
    fromAxis: (text) => Date.parse(`${text.includes(":") ? text.replace(" ", "T") : `${text}T00:00`}Z`) + offset,
    zone: samples.some((ms) => offsetMs(ms) !== offset) ? ZONE_NAMES.formatToParts(endMs).find(({ type }) => type === "timeZoneName").value : "",
  };
}

// A unit -> the next larger one, and how many make one of that.
const LARGER_UNITS = { ms: ["s", 1000], s: ["min", 60], min: ["h", 60], GiB: ["TiB", 1024], W: ["kW", 1000], kW: ["MW", 1000] };

// Returns the unit for an axis of these values, and how many of the values' own unit make one of it.
export function axisOf(values, unit, size = 1) {
  const [larger, factor] = LARGER_UNITS[unit] ?? [];
  return larger && values.some((value) => value >= 2 * factor * size) ? axisOf(values, larger, size * factor) : { unit, size };
}

// Formats a value to about three digits. An unknown value is a dash.
export function formatValue(value, unit = "") {
  if (value == null) return "–";
  if (unit === "ms" && value >= 999.5) return formatValue(value / 1000, "s");
  const axis = axisOf([value], unit);
  if (axis.size > 1) return formatValue(value / axis.size, axis.unit);
  const digits = value >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: value >= 1 ? 3 : 2 };
  return value.toLocaleString("en-US", digits) + (["", "%", "/s"].includes(unit) ? "" : "\u00a0") + unit;
}

let loading = null;

// Loads Plotly once. After a failure, the next call tries again.
export function loadPlotly(src) {
  return (loading ??= new Promise((onload, reject) => {
    const onerror = () => {
      loading = null;
      reject(new Error(`${src} did not load`));
    };
    document.head.append(element("script", { src, onload, onerror }));
  }));
}

export function layout({ xaxis, yaxis, legend, ...rest }) {
  const axis = { gridcolor: colour("--line"), zeroline: false, automargin: true, ticklabelstandoff: 4, exponentformat: "none", separatethousands: true };
  return {
    margin: { l: 8, r: 8, t: 8, b: 8 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("--muted") },
    paper_bgcolor: colour("--panel"),
    plot_bgcolor: colour("--panel"),
    xaxis: { ...axis, type: "date", tickangle: 0, ...xaxis },
    yaxis: { ...axis, rangemode: "tozero", fixedrange: true, ...yaxis },
    legend: { orientation: "h", y: 1, yanchor: "bottom", ...legend },
    hovermode: "x unified",
    // A finger that crosses a chart is scrolling the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    ...rest,
  };
}
