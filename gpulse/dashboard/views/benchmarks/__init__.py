"""The pages under /benchmarks."""
