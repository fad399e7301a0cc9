"""The core app's periodic jobs."""

import time
from collections.abc import Iterable
from datetime import timedelta

from django.contrib.sessions.backends.db import SessionStore
from django.utils import timezone

from gpulse.core.clock_steps import retention_now
from gpulse.core.db.locks import exclusive
from gpulse.core.timeseries import packing, store

_PACKING_SECONDS = 40
_EXPIRY_SECONDS = 10
# Wait this long after a window ends, or reports that are still in flight would cause it to be packed twice.
_PACKING_DELAY = timedelta(seconds=15)


def pack_history() -> None:
    """Delete the history that is past its retention, and pack recent points into blocks."""
    with exclusive("history") as held:
        if held:
            # Expiry goes first, because it is what frees space on a full disk.
            run_throttled(store.expiry_steps(retention_now()), _EXPIRY_SECONDS)
            run_throttled(packing.steps(store.to_ms(timezone.now() - _PACKING_DELAY)), _PACKING_SECONDS)


def run_throttled(steps: Iterable[None], seconds: float) -> None:
    """Run the steps for at most `seconds`, sleeping after each for as long as it took.

    The sleeps let ingest have the GIL and SQLite's write lock.
    """
    began = time.monotonic()
    deadline = began + seconds
    for _ in steps:
        if (now := time.monotonic()) >= deadline:
            return
        time.sleep(min(now - began, deadline - now))
        began = time.monotonic()


def expire_sessions() -> None:
    SessionStore.clear_expired()
