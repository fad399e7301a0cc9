"""Keeps one report that cannot be stored from holding up the queue behind it."""

import logging
from collections.abc import Callable, Sequence

from django.db import DataError

from agent.wire import Envelope
from fleet.ingest import Reason, Refusal

logger = logging.getLogger(__name__)
Batch = Sequence[Envelope | Refusal]

# What a report's content can cause. An outage, or a schema that has moved on, is not here: then everything must wait.
_OWN_FAULT = (DataError, ValueError, ArithmeticError, LookupError)


def salvage(store: Callable[[Batch], object], batch: Batch) -> None:
    try:
        store(batch)
    except _OWN_FAULT:
        if len(batch) > 1:
            salvage(store, batch[: len(batch) // 2])
            salvage(store, batch[len(batch) // 2 :])
        else:
            logger.exception("A report could not be stored, and is dropped")
            store([Refusal(Reason.MALFORMED, "the report could not be stored")])
