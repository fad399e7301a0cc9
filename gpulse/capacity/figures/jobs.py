"""The periodic jobs. They are separate so that reading history never delays the advice for autoscalers."""

from collections.abc import Callable

from django.utils import timezone

from endpoints.models import Endpoint
from endpoints.snapshot import FleetSnapshot
from endpoints.snapshot_loader import load_snapshot
from gpulse.capacity.figures.sizings import refresh_sizings
from gpulse.capacity.figures.slos import BUDGET_WINDOW, BURN_WINDOWS
from gpulse.capacity.figures.traffic import refresh_traffic
from gpulse.core import heartbeats


def store_traffic_figures() -> None:
    _refresh(refresh_traffic)


def store_history_figures() -> None:
    _refresh(*(window.refresh for window in (*BURN_WINDOWS, BUDGET_WINDOW)), refresh_sizings)


def _refresh(*steps: Callable[[FleetSnapshot], None]) -> None:
    now = timezone.now()
    if not (heartbeats.is_recent(heartbeats.last_beat(heartbeats.EVALUATION), now) and Endpoint.objects.exists()):
        return
    snapshot = load_snapshot(now)
    try:
        for step in steps:
            step(snapshot)
    finally:
        snapshot.release_references()
