"""A logging filter that keeps a lasting failure from flooding the log."""

import logging
from collections.abc import Callable, Hashable
from typing import NamedTuple

_REPEAT_SECONDS = 60


class LogSummary(NamedTuple):
    cause: Hashable  # records with the same cause count as repeats of each other
    message: str


class OncePerMinuteFilter(logging.Filter):
    """Replaces a record and its traceback with a one-line summary, and drops the repeats of the next minute.

    A record for which `summarize` returns None passes unchanged.
    """

    def __init__(self, summarize: Callable[[logging.LogRecord], LogSummary | None]) -> None:
        super().__init__()
        self._summarize = summarize
        self._logged_at: dict[Hashable, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if (summary := self._summarize(record)) is None:
            return True
        if 0 <= record.created - self._logged_at.get(summary.cause, float("-inf")) < _REPEAT_SECONDS:
            return False
        self._logged_at[summary.cause] = record.created
        record.msg, record.args, record.exc_info, record.exc_text = summary.message, (), None, None
        return True
