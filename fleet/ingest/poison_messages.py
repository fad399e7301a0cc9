"""Keeps a report that cannot be stored from blocking those behind it, in the queue or in an agent's spool."""

import logging
from collections.abc import Callable, Sequence

from django.db import DataError

from fleet.ingest.reports import RefusalReason, ReportRefusal
from gpulse.protocol.envelope import Envelope

logger = logging.getLogger(__name__)
ReportBatch = Sequence[Envelope | ReportRefusal]

# The errors that a report's content can cause. An outage or a newer schema is not among them, since every report must
# then wait and none may be dropped.
_CONTENT_ERRORS = (DataError, ValueError, ArithmeticError, LookupError)


def store_or_bisect(store: Callable[[ReportBatch], list[ReportRefusal]], batch: ReportBatch) -> list[ReportRefusal]:
    """Store the batch. If its content makes that fail, halve it until the bad report is found, and drop that one."""
    try:
        return store(batch)
    except _CONTENT_ERRORS:
        if len(batch) > 1:
            return store_or_bisect(store, batch[: len(batch) // 2]) + store_or_bisect(store, batch[len(batch) // 2 :])
        logger.exception("A report could not be stored, and is dropped")
        dropped = batch[0]
        if isinstance(dropped, Envelope):
            dropped = ReportRefusal(RefusalReason.MALFORMED, "the report could not be stored", dropped)
        return store([dropped])
