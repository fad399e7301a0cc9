"""Schedules, runs and records health checks, generation probes, platform polls and exporter scrapes."""
