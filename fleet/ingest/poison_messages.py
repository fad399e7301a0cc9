"""Keeps one report that cannot be stored from holding up those behind it, in the queue or in an agent's spool."""

import logging
from collections.abc import Callable, Sequence

from django.db import DataError

from fleet.ingest.reports import Reason, Refusal
from gpulse.protocol.envelope import Envelope

logger = logging.getLogger(__name__)
Batch = Sequence[Envelope | Refusal]

# What a report's content can cause. An outage, or a schema that has moved on, is not here: then everything must wait.
_OWN_FAULT = (DataError, ValueError, ArithmeticError, LookupError)


def salvage(store: Callable[[Batch], list[Refusal]], batch: Batch) -> list[Refusal]:
    try:
        return store(batch)
    except _OWN_FAULT:
        if len(batch) > 1:
            return salvage(store, batch[: len(batch) // 2]) + salvage(store, batch[len(batch) // 2 :])
        logger.exception("A report could not be stored, and is dropped")
        return store([Refusal(Reason.MALFORMED, "the report could not be stored")])
