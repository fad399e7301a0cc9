"""Receives agents' reports by HTTP(S) or from the Celery queue, verifies them and stores them."""
