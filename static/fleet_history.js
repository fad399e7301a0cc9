// The fleet's totals gain a point every ten minutes, so this page needs no socket.
import { drawCharts } from "./charts.js";

drawCharts();
setInterval(drawCharts, 61_000);
