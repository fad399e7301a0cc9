"""Delivers reports to the server over Celery or HTTP(S), and keeps them on disk until they are stored."""
