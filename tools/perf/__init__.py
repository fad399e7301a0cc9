"""Benchmarks of gpulse itself. docs/performance.md has their method and results."""
