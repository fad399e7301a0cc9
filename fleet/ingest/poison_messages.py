"""Keeps one report that cannot be stored from holding up those behind it, in the queue or in an agent's spool."""

import logging
from collections.abc import Callable, Sequence

from django.db import DataError

from fleet.ingest.reports import RefusalReason, ReportRefusal
from gpulse.protocol.envelope import Envelope

logger = logging.getLogger(__name__)
ReportBatch = Sequence[Envelope | ReportRefusal]

# What a report's content can cause. An outage, or a schema that has moved on, is not here: then everything must wait.
_CONTENT_ERRORS = (DataError, ValueError, ArithmeticError, LookupError)


def store_or_bisect(store: Callable[[ReportBatch], list[ReportRefusal]], batch: ReportBatch) -> list[ReportRefusal]:
    try:
        return store(batch)
    except _CONTENT_ERRORS:
        if len(batch) > 1:
            return store_or_bisect(store, batch[: len(batch) // 2]) + store_or_bisect(store, batch[len(batch) // 2 :])
        logger.exception("A report could not be stored, and is dropped")
        return store([ReportRefusal(RefusalReason.MALFORMED, "the report could not be stored")])
