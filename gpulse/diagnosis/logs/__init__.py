"""Diagnoses and filters logs in linear time and bounded memory. The entry point is `analysis.diagnose`."""
