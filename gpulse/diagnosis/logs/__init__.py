"""Reads any log, in linear time and bounded memory. `judge.diagnose` is the way in."""
