"""Diagnoses engines from their launch settings, memory figures and logs. Nothing here does I/O or uses Django."""
