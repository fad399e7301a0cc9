"""Outbound HTTP, engine adapters and the streamed probe."""
