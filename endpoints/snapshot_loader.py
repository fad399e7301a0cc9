"""Loads a FleetSnapshot in a fixed number of queries, from rows that are cached between snapshots."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime, timedelta
from operator import attrgetter
from typing import TypeVar

from django.core.signals import request_finished, request_started
from django.db.models import Q
from django.dispatch import receiver

from endpoints.linking.node_names import NodesByName
from endpoints.models import Endpoint, Replica, State
from endpoints.snapshot import EndpointView, FleetSnapshot, ReplicaView
from endpoints.spec import Timing
from fleet.cached_rows import nodes_with_gpus
from fleet.models import Engine, Node
from gpulse.clients.platforms.base import Instance, InstancePhase
from gpulse.core import heartbeats
from gpulse.core.db.row_cache import RowCache

RECENT = timedelta(hours=1)
Row = TypeVar("Row", Endpoint, Replica)


def _is_on_retired_node(instance: Instance, retired: NodesByName) -> bool:
    """Return whether a failed instance was on a retired node, which a platform goes on listing for minutes.

    An instance that the platform still calls ready does not count: its node may have lost only its agent.
    """
    return instance.phase is InstancePhase.FAILED and any(retired.of_member(member) for member in instance.members)


class _EngineCache:
    """The cached engine rows, each attached to the newest copy of its node."""

    def __init__(self) -> None:
        self._rows = RowCache(Engine, attrgetter("started_at", "pk"), is_steady=True)
        self._attached: dict[int, tuple[Engine, Node, Engine]] = {}

    def read(self, wanted: Q, nodes: Mapping[int, Node]) -> dict[int, Engine]:
        earlier, attached = self._attached, {}
        for pk, row in self._rows.read(Engine.objects.filter(wanted)).items():
            # Each query sees the database a moment later than the one before, so an engine's node may not be loaded.
            if node := nodes.get(row.node_id):
                known = earlier.get(pk)
                attached[pk] = known if known and known[0] is row and known[1] is node else (row, node, row.on(node))
        self._attached = attached
        return {pk: engine for pk, (_, _, engine) in attached.items()}


_ENGINES = _EngineCache()
ENDPOINTS = RowCache(Endpoint, attrgetter("name"), is_steady=True)
REPLICAS = RowCache(Replica, attrgetter("id"))
_request = threading.local()


@receiver(request_started)
def _track_snapshots(**_: object) -> None:
    _request.snapshots = []


@receiver(request_finished)
def _release_snapshots(**_: object) -> None:
    """Release the snapshots that this thread's request loaded, so that no view has to."""
    for snapshot in vars(_request).pop("snapshots", []):
        snapshot.release_references()


def load_snapshot(now: datetime) -> FleetSnapshot:
    """Load the fleet for display. Every state reads `unknown` if evaluation has not run recently."""
    # Read the heartbeat first, so that the states are at least as new as it is.
    evaluated_at = heartbeats.last_beat(heartbeats.EVALUATION)
    fleet = load_stored_snapshot(now)
    getattr(_request, "snapshots", []).append(fleet)
    if evaluated_at and not heartbeats.is_recent(evaluated_at, now):
        for view in fleet.endpoints:
            view.row, view.is_stale = _as_stale(view.row, evaluated_at, now), True
            for server in view.servers:
                server.row = _as_stale(server.row, evaluated_at, now)
                server.row.observation = server.observation.model_copy(update={"metrics_at": None})
                server.row._state.fields_cache["endpoint"] = view.row
    return fleet


def _as_stale(shared: Row, evaluated_at: datetime, now: datetime) -> Row:
    """Return a copy of the row whose state is `unknown`, with the last known state in its reason."""
    row = shared.copy()
    why = "gpulse is not evaluating the fleet"
    if shared.state != State.UNKNOWN:
        row.state_since = evaluated_at
        why += f"; it was {shared.state} at {evaluated_at:%Y-%m-%d %H:%M:%S} UTC"
    row.state, row.state_reason, row.state_since = State.UNKNOWN, why, min(row.state_since, now)
    row.row_version = -shared.row_version  # so that nothing cached for the stored row is reused for this copy
    return row


def load_stored_snapshot(now: datetime) -> FleetSnapshot:
    """Load the fleet with its states as last stored, however old they are. Only evaluation should need this.

    The rows are shared with other snapshots and threads, so do not change them. The views belong to this snapshot.
    """
    every_node = nodes_with_gpus()
    retired = NodesByName.of(node for node in every_node if node.retired_at and node.is_retired)
    nodes = {node.id: node for node in every_node if node.name not in retired}
    current = Replica.objects.filter(Q(retired_at=None) | Q(retired_at__gte=now - RECENT))
    links = Replica.engines.through.objects.filter(replica__in=current)
    wanted = Q(ended_at=None) | Q(ended_at__gte=now - RECENT) | Q(pk__in=links.values("engine_id"))
    engines, launches = _ENGINES.read(wanted, nodes), defaultdict(list)
    for replica_id, engine_id in links.values_list("replica_id", "engine_id"):
        if engine_id in engines:
            launches[replica_id].append(engines[engine_id])
    for several in (of_replica for of_replica in launches.values() if len(of_replica) > 1):
        several.sort(key=attrgetter("started_at", "id"))

    defaults, by_name = Timing.load(), NodesByName.of(nodes.values())
    views = {pk: EndpointView(row, row.timing(defaults)) for pk, row in ENDPOINTS.read().items()}
    for pk, stored in REPLICAS.read(current).items():
        if view := views.get(stored.endpoint_id):
            _add_replica(stored, view, launches[pk], by_name, retired)
    return FleetSnapshot(now, nodes, by_name, list(engines.values()), list(views.values()))


def _add_replica(
    stored: Replica, view: EndpointView, launches: list[Engine], nodes: NodesByName, retired: NodesByName
) -> None:
    instance, platform = view.row.instances.get(stored.key), view.row.spec.platform
    node = nodes.get(stored.node_name) or (
        nodes.of_member(instance.members[0]) if instance and instance.members else None
    )
    if instance and node is None and _is_on_retired_node(instance, retired):
        instance = None
    replica = ReplicaView(stored, view, launches, node, instance)
    stored._state.fields_cache["endpoint"] = view.row
    if stored.is_gateway:
        view.gateway = None if stored.retired_at else replica
    elif not stored.retired_at and (instance or not platform):
        view.replicas.append(replica)
    elif platform:  # only a platform's former replicas are listed, not those that a user removed
        view.retired.append(replica)


def retired_since(start: datetime) -> list[Endpoint]:
    """Return the retired endpoints that may have history after `start`."""
    return list(Endpoint.with_retired.filter(retired_at__gte=start).defer("platform_json").order_by("name"))


def retired_view(name: str) -> EndpointView | None:
    """Return a retired endpoint, which no snapshot has, so that its history can be shown."""
    row = Endpoint.with_retired.filter(name=name).exclude(retired_at=None).first()
    if row is None:
        return None
    row.state_reason, row.platform_json = f"it has retired, because {row.retired_because}", "{}"
    return EndpointView(row, row.timing(Timing.load()))
