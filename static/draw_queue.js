// Draws one chart at a time, those on the screen first, so that a page of many charts keeps responding.
const MARGIN_PX = 200;

const waiting = new Map(); // a plot -> the function that draws it
let isScheduled = false;

function isNearScreen(plot) {
  const { top, bottom } = plot.getBoundingClientRect();
  return bottom > -MARGIN_PX && top < innerHeight + MARGIN_PX;
}

function drawNext() {
  isScheduled = false;
  for (const plot of waiting.keys()) if (!plot.isConnected) waiting.delete(plot);
  const plots = [...waiting.keys()];
  const next = plots.find(isNearScreen) ?? plots.find((plot) => plot.hasAttribute("aria-busy"));
  if (!next) return;
  const draw = waiting.get(next);
  cancelDrawing(next);
  schedule();
  draw();
}

function schedule() {
  if (isScheduled || !waiting.size) return;
  isScheduled = true;
  setTimeout(drawNext);
}

// Replaces the plot's waiting drawing. A lazy one waits until the plot is scrolled to.
export function drawSoon(plot, draw, { isLazy }) {
  if (!isLazy) plot.setAttribute("aria-busy", "true");
  waiting.set(plot, draw);
  schedule();
}

export function cancelDrawing(plot) {
  waiting.delete(plot);
  plot.removeAttribute("aria-busy");
}

for (const type of ["scroll", "resize"]) addEventListener(type, schedule, { passive: true });
