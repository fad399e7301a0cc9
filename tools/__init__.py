"""Tools for developers, which are not installed: fuzzers, and benchmarks of gpulse itself."""
