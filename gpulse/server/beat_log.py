"""Shortens beat's error log. Celery logs some 200 lines for each task that Redis rejects, several times a second."""

import logging

from gpulse.common.log_filters import LogSummary, OncePerMinuteFilter


def beat_log_filter() -> logging.Filter:
    """Return the filter for the `celery.beat` logger."""
    return OncePerMinuteFilter(_summarize_failure)


def _summarize_failure(record: logging.LogRecord) -> LogSummary | None:
    return LogSummary("send", f"Workers get no work: {record.exc_info[1]}") if record.exc_info else None


_REPEAT_SECONDS = 60


class OneLineAMinute(logging.Filter):
    _said_at = float("-inf")

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.exc_info:
            return True
        if 0 <= record.created - self._said_at < _REPEAT_SECONDS:
            return False
        self._said_at = record.created
        record.msg, record.args, record.exc_info = "Workers get no work: %s", (record.exc_info[1],), None
        return True
