"""The periodic job that precomputes a large fleet's forecasts and daily usage."""

from collections.abc import Iterator
from datetime import datetime

from django.utils import timezone

from endpoints.snapshot_loader import load_snapshot
from gpulse.capacity import precomputed
from gpulse.capacity.cost import daily_usage
from gpulse.capacity.forecast import fleet
from gpulse.core.db.locks import exclusive
from gpulse.core.tasks import run_throttled

_MAX_SECONDS = 15


def precompute_capacity() -> None:
    """Compute the results that are missing or due, for a few seconds at most. The next run continues."""
    with exclusive("capacity") as held:
        if held:
            run_throttled(precompute_steps(timezone.now()), _MAX_SECONDS)


def precompute_steps(now: datetime) -> Iterator[None]:
    """Compute every result that is missing or due, yielding after each batch."""
    if precomputed.is_fleet_small():
        precomputed.delete_others("", ())
        fleet.cache_load_limits(now)
        return
    snapshot = load_snapshot(now)
    try:
        yield from fleet.refresh_steps(snapshot)
        yield from daily_usage.refresh_steps(snapshot)
    finally:
        snapshot.release_references()
