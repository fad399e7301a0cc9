"""The parts of tools/perf/fleet.py: a real installation, a simulated fleet to load it, and the scenarios."""
