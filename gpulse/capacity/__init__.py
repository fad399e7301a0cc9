"""Benchmark runs, supply, demand, placement and cost."""
