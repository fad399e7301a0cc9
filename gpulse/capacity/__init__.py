"""Capacity planning: benchmark runs, GPU allocation, forecasts, what-if scenarios, placement and cost."""
