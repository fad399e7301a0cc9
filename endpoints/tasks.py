"""Periodic jobs of the endpoints app."""

from datetime import datetime
from typing import NamedTuple

from django.conf import settings

from endpoints.discovery.retirement import REMOVED_BY_HAND
from endpoints.linking.linker import Linker
from endpoints.models import Change, Deploy, Endpoint, Replica, UptimeInterval
from endpoints.snapshot import EndpointView, FleetSnapshot
from endpoints.snapshot_loader import load_stored_snapshot
from endpoints.state.endpoint import EndpointStatuses
from endpoints.state.refresh import refresh_states
from endpoints.state.status import Status
from gpulse.core.clock_steps import retention_now
from gpulse.core.timeseries.store import to_ms


class _ReadyEndpoint(NamedTuple):
    versions: list[int]
    endpoint: Status
    replicas: list[Status]
    gateway: Status | None


class EndpointStateJob:
    """Links replicas to their engines, and stores every endpoint's state and changes. Not thread-safe.

    It runs every second, as the first step of evaluation.
    """

    def __init__(self) -> None:
        self._linker = Linker()
        self._ready: dict[int, _ReadyEndpoint] = {}

    def run(self, now: datetime, *, is_full: bool = True) -> tuple[FleetSnapshot, dict[int, EndpointStatuses]]:
        """Return the fleet and each endpoint's statuses by id, so that the rules see the rows that the states are of.

        Unless `is_full`, an endpoint that was not impaired keeps its statuses while none of its rows changes.
        """
        snapshot = load_stored_snapshot(now)
        self._linker.link(snapshot)
        earlier, self._ready, found = {} if is_full else self._ready, {}, {}
        for view in snapshot.endpoints:
            pk, versions = view.row.id, _row_versions(view)
            if (known := earlier.get(pk)) and known.versions == versions:
                replicas = list(zip(view.replicas, known.replicas, strict=True))
                found[pk] = EndpointStatuses(known.endpoint, replicas, known.gateway, is_unchanged=True)
                self._ready[pk] = known
                continue
            found[pk] = statuses = refresh_states(view, now)
            if not statuses.is_impaired:
                own = [status for _, status in statuses.replicas]
                self._ready[pk] = _ReadyEndpoint(versions, statuses.endpoint, own, statuses.gateway)
        return snapshot, found


def _row_versions(view: EndpointView) -> list[int]:
    versions = [view.row.row_version, len(view.replicas)]
    for server in view.servers:
        versions.append(server.row.row_version)
        versions += [launch.row_version for launch in server.launches]
    return versions


def expire_endpoint_history() -> None:
    """Delete the changes, deploys, uptime intervals, and retired replicas and endpoints, past the rollup retention."""
    oldest = retention_now() - settings.ROLLUP_RETENTION
    Change.objects.filter(at__lt=oldest).delete()
    Deploy.objects.filter(changed_at__lt=oldest).delete()
    UptimeInterval.objects.filter(end_ms__lt=to_ms(oldest)).delete()
    Replica.objects.filter(retired_at__lt=oldest).delete()
    Endpoint.with_retired.filter(retired_at__lt=oldest).exclude(retired_because=REMOVED_BY_HAND).delete()
