"""Periodic jobs of the endpoints app."""

from datetime import datetime

from django.conf import settings

from endpoints.linking.linker import Linker
from endpoints.models import Change, Replica, UptimeInterval
from endpoints.snapshot import FleetSnapshot, load_stored_snapshot
from endpoints.state.endpoint import EndpointStatuses
from endpoints.state.refresh import refresh_states
from gpulse.core.clock_steps import retention_now
from gpulse.core.timeseries.store import to_ms


def refresh_endpoint_states(now: datetime, linker: Linker) -> tuple[FleetSnapshot, dict[int, EndpointStatuses]]:
    """Link replicas to their engines, and store every endpoint's state and changes.

    This runs every second, as the first step of evaluation. It returns the fleet and each endpoint's statuses by id, so
    that the rules see the same rows that the states were worked out from.
    """
    snapshot = load_stored_snapshot(now)
    linker.link(snapshot)
    return snapshot, {view.row.id: refresh_states(view, now) for view in snapshot.endpoints}


def expire_endpoint_history() -> None:
    """Delete the changes, uptime intervals and retired replicas that are older than the rollup retention."""
    oldest = retention_now() - settings.ROLLUP_RETENTION
    Change.objects.filter(at__lt=oldest).delete()
    UptimeInterval.objects.filter(end_ms__lt=to_ms(oldest)).delete()
    Replica.objects.filter(retired_at__lt=oldest).delete()
