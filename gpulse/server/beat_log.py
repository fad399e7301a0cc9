"""Shortens beat's error log. Celery logs some 200 lines for each task that Redis rejects, several times a second."""

import logging

from gpulse.common.log_filters import LogSummary, OncePerMinuteFilter


def beat_log_filter() -> logging.Filter:
    """Return the filter for the `celery.beat` logger."""
    return OncePerMinuteFilter(_summarize_failure)


def _summarize_failure(record: logging.LogRecord) -> LogSummary | None:
    return LogSummary("send", f"Workers get no work: {record.exc_info[1]}") if record.exc_info else None
