import time
from collections.abc import Iterable
from datetime import timedelta

from django.contrib.sessions.backends.db import SessionStore
from django.utils import timezone

from gpulse.core.clock_steps import retention_now
from gpulse.core.db.locks import exclusive
from gpulse.core.timeseries import packing, store

_PACKING_SECONDS, _EXPIRY_SECONDS = 40, 10
# Reports that are on their way as a window ends would have it packed twice.
_PACKING_DELAY = timedelta(seconds=15)


def pack_history() -> None:
    with exclusive("history") as held:
        if held:
            # Expiry first: on a full disk it is what makes room.
            run_throttled(store.expiry_steps(retention_now()), _EXPIRY_SECONDS)
            run_throttled(packing.steps(store.to_ms(timezone.now() - _PACKING_DELAY)), _PACKING_SECONDS)


def run_throttled(steps: Iterable[None], seconds: float) -> None:
    """Rests as long as each step took, so that ingest has its turn at the GIL and at SQLite's one writer."""
    began = time.monotonic()
    deadline = began + seconds
    for _ in steps:
        if (now := time.monotonic()) >= deadline:
            return
        time.sleep(min(now - began, deadline - now))
        began = time.monotonic()


def expire_sessions() -> None:
    SessionStore.clear_expired()
