"""The parts of benchmarks/fleet.py: a real installation, a simulated fleet to load it, and the scenarios."""
