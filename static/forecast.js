// Draws an endpoint's load, forecast and backtest from the JSON in its page.
import { axisClock, CONFIG, colour, layout } from "./plots.js";

const data = JSON.parse(document.getElementById("forecast-data").textContent);
const hovertemplate = "%{y:,.3~r}";
const MIN_FORECAST_DAYS = 28;

// Days keep their UTC dates, which are the ones in the page's sentences.
const series = (days, field, name, style) => ({
  name, x: days.map((day) => day.at.slice(0, 10)), y: days.map((day) => day[field]), hovertemplate, ...style,
});
const line = (color, dash) => ({ mode: "lines", line: { color, width: 1.5, dash } });
const dots = (color) => ({ mode: "lines+markers", line: { color, width: 1.5 }, marker: { size: 5 } });

function forecast(all) {
  const days = all.filter((day) => day.expected !== null);
  const edge = { mode: "lines", line: { width: 0 }, legendgroup: "range" };
  return [
    series(days, "low", "Low", { ...edge, showlegend: false }),
    series(days, "high", "Range", { ...edge, fill: "tonexty", fillcolor: `${colour("--other")}38` }),
    series(days, "expected", "Forecast", line(colour("--other"))),
  ];
}

function capacity(x) {
  if (!data.capacity) return [];
  const isFloor = data.capacity_per_replica.basis === "at-least";
  const style = line(colour(isFloor ? "--muted" : "--bad"), "dash");
  const name = isFloor ? "Capacity, at least" : "Capacity now";
  return [{ name, x: [x[0], x.at(-1)], y: [data.capacity, data.capacity], hoverinfo: "skip", ...style }];
}

function draw(id, traces, xaxis = {}, shapes = []) {
  if (!document.getElementById(id)) return;
  const style = layout({
    xaxis: { nticks: innerWidth < 700 ? 4 : 8, ...xaxis },
    yaxis: { nticks: 6 },
    showlegend: true,
    legend: { traceorder: "normal" },
    shapes,
  });
  Plotly.react(id, traces, style, CONFIG);
}

function drawPeaks() {
  const { earliest, latest } = data.run_out;
  // Far past the day when it runs out, or with no such day, a forecast would only squash the rest of the chart.
  const until = latest ? data.forecast_days.findIndex((day) => day.at.startsWith(latest)) + 14 : Infinity;
  const last = earliest ? until : 0;
  const ahead = data.forecast_days.slice(0, Math.max(last, MIN_FORECAST_DAYS));
  const x = [...data.past_days, ...ahead].map((day) => day.at.slice(0, 10));
  const outliers = data.past_days.filter((day) => day.is_one_off);
  const ring = { mode: "markers", marker: { symbol: "circle-open", size: 12, color: colour("--text") } };
  const runsOut = {
    type: "rect", x0: earliest, x1: latest ?? x.at(-1), yref: "paper", y0: 0, y1: 1, layer: "below",
    fillcolor: `${colour("--bad")}22`, line: { width: 0 }, name: "Runs out", showlegend: true,
  };
  const traces = [
    series(data.past_days, "peak", "Peak", dots(colour("--engine"))),
    series(outliers, "peak", "One-off, left out", { ...ring, hoverinfo: "skip", hovertemplate: null }),
    ...forecast(ahead),
    ...capacity(x),
  ];
  draw("peaks", traces, x.length < 8 ? { dtick: 86_400_000 } : {}, earliest ? [runsOut] : []);
}

function drawAll() {
  const { start_ms, step_ms, values } = data.load;
  const { toAxis, zone } = axisClock({ startMs: start_ms, endMs: start_ms + values.length * step_ms });
  const x = values.map((_, index) => toAxis(start_ms + index * step_ms));
  const style = values.length < 144 ? dots(colour("--engine")) : line(colour("--engine"));
  const week = data.backtest_days;
  drawPeaks();
  const xaxis = zone ? { hoverformat: `%b %-d, %H:%M ${zone}` } : {};
  // Around a lone point, Plotly would draw an axis two milliseconds long.
  if (values.length === 1) xaxis.range = [local(start_ms - step_ms), local(start_ms + step_ms)];
  draw("load", [{ name: "Served", x, y: values, hovertemplate, ...style }, ...capacity(xaxis.range ?? x)], xaxis);
  const naive = series(week, "week_before", "Week before", line(colour("--muted"), "dot"));
  const actual = series(week, "peak", "Actual", dots(colour("--engine")));
  draw("backtest", [...forecast(week), naive, actual], { tickformat: "%a<br>%-d", dtick: 86_400_000 });
}

drawAll();
document.addEventListener("themechange", drawAll);
