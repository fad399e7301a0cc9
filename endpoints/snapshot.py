"""The whole fleet at one moment, loaded in a fixed number of queries. States, rules and pages all read this."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import TypeVar

from django.db.models import Q

from endpoints.linking.node_names import NodesByName
from endpoints.models import Endpoint, Replica, State
from endpoints.observations.observation import Observation
from endpoints.serverless.view import ServerlessView
from endpoints.spec import Timing
from fleet.cached_rows import nodes_with_gpus
from fleet.models import Engine, Gpu, Node
from gpulse.clients.platforms import PLATFORMS
from gpulse.clients.platforms.base import Instance, InstancePhase
from gpulse.core import heartbeats
from gpulse.core.db.row_cache import RowCache
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import Launch, LaunchError, parse_command

RECENT = timedelta(hours=1)
_GPU_ENGINES = ("vllm", "sglang", "tgi")
Row = TypeVar("Row", Endpoint, Replica)


@dataclass
class ReplicaView:
    row: Replica
    endpoint: "EndpointView" = field(repr=False)
    launches: list[Engine]  # oldest first, ended ones included
    named_node: Node | None
    instance: Instance | None = None  # what its platform says of it

    @property
    def observation(self) -> Observation:
        return self.row.observation

    @property
    def name(self) -> str:
        name = self.endpoint.row.name
        return f"{name} ({self.row.key})" if len(self.endpoint.replicas) > 1 else name

    @property
    def engines(self) -> list[Engine]:
        return [engine for engine in self.launches if engine.ended_at is None]

    @property
    def node(self) -> Node | None:
        return self.launches[-1].node if self.launches else self.named_node

    @property
    def nodes(self) -> list[Node]:
        """Wherever it runs, has lately run, or is said to."""
        found = [*(launch.node for launch in self.launches), *filter(None, [self.named_node])]
        return found if len(found) < 2 else list(dict.fromkeys(found))

    @property
    def runs_engine(self) -> bool:
        """False for a part such as a router, to which the endpoint's engine and `launch` do not apply."""
        snapshot = self.endpoint.row.platform.snapshot if self.instance else None
        parts = snapshot.parts if snapshot else []
        if len(parts) == 1 and self.endpoint.row.spec.launch:
            return True
        return all(part.runs_engine for part in parts if self.instance and part.name == self.instance.part)

    @property
    def declared_launch(self) -> Launch | None:
        command = (self.instance.launch if self.instance else None) or self.endpoint.row.spec.launch
        return _parsed(command) if command and self.runs_engine else None

    @property
    def engine_kind(self) -> str | None:
        """What the endpoint is known to run, or else what its `launch` starts. None for a gateway or a service."""
        kind = self.endpoint.engine or (self.declared_launch or Launch()).engine
        return kind if kind in _GPU_ENGINES and self.runs_engine else None

    @property
    def gpus(self) -> list[Gpu]:
        """Those that its processes hold; or, where no agent has seen them, those that its settings single out."""
        if self.launches and not self.has_detached_workers:
            return [gpu for engine in self.engines for gpu in engine.node.known_gpus if gpu.uuid in engine.gpu_uuids]
        return declared_gpus(self.node, self.declared_launch or Launch()) if self.node and self.runs_engine else []

    @property
    def has_detached_workers(self) -> bool:
        """Under Ray Serve the processes on the cards are the raylet's children, and so outside the engine's tree."""
        is_ray = bool(self.endpoint.row.spec.ray_serve and self.engines)
        return is_ray and not any(engine.gpu_uuids for engine in self.engines)


@lru_cache(maxsize=1024)
def _parsed(command: str) -> Launch | None:
    """None for a platform's launch that its engine would refuse too."""
    try:
        return parse_command(command)
    except LaunchError:
        return None


def declared_gpus(node: Node, launch: Launch) -> list[Gpu]:
    gpus = node.known_gpus
    if (visible := launch.environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        words = [word.strip() for word in visible.split(",") if word.strip()]
        by_uuid = [gpu for word in words for gpu in gpus if word.startswith("GPU-") and gpu.uuid.startswith(word)]
        # CUDA numbers unlike cards fastest first, which need not be NVML's order.
        same_order = len({gpu.name for gpu in gpus}) == 1 or launch.environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        by_index = [gpu for word in words for gpu in gpus if same_order and word == str(gpu.index)]
        return (by_uuid or by_index)[: launch.gpu_count]
    return gpus if len(gpus) == launch.gpu_count else []


@dataclass
class EndpointView:
    row: Endpoint
    timing: Timing
    replicas: list[ReplicaView] = field(default_factory=list)
    gateway: ReplicaView | None = None
    retired: list[ReplicaView] = field(default_factory=list)  # those that its platform has lately stopped listing
    is_stale: bool = False  # evaluation has stopped, so neither its state nor its figures are current

    @property
    def servers(self) -> list[ReplicaView]:
        """Its replicas, the retired ones and its gateway."""
        return [*self.replicas, *self.retired, *filter(None, [self.gateway])]

    @property
    def probed(self) -> list[ReplicaView]:
        """The replicas, or the gateway where it is the only way to them."""
        return [one for one in self.replicas if one.observation.healthy_at or not one.instance] or [
            *filter(None, [self.gateway])
        ]

    @cached_property
    def serverless(self) -> ServerlessView | None:
        return ServerlessView.of(self.row, self.timing)

    @property
    def platform_title(self) -> str | None:
        name = self.row.spec.platform_name
        return PLATFORMS[name].title if name else None

    @property
    def form(self) -> ConfigFormat | None:
        """How its fixes are written. None leaves it to each log."""
        snapshot = self.row.platform.snapshot
        return self.row.spec.fixes_as or (snapshot.form if snapshot else None)

    @property
    def engine(self) -> str | None:
        detected = (r.observation.identity.engine for r in self.probed if r.observation.identity)
        seen_by_agents = (engine.details.kind for r in self.replicas for engine in r.launches)
        launches = (r.declared_launch for r in self.replicas if r.instance and r.instance.launch)
        launched = next((one.engine for one in (*launches, self.serverless and self.serverless.launch) if one), None)
        return next(detected, None) or self.row.spec.engine or next(seen_by_agents, launched)

    @property
    def models(self) -> list[str]:
        if self.serverless:
            return [*filter(None, [self.serverless.details.setup.model])]
        identities = [replica.observation.identity for replica in self.probed]
        return list(dict.fromkeys(model for identity in identities if identity for model in identity.models))

    @property
    def gpus(self) -> list[Gpu]:
        return list({gpu.uuid: gpu for replica in self.replicas for gpu in replica.gpus}.values())

    def latency(self, field_name: str) -> float | None:
        """Of the slowest replica's last probe. A probe that got no answer has no latency."""
        probes = [r.observation.last_probe for r in self.probed if r.observation.is_answering and not self.is_stale]
        values: list[float | None] = [getattr(probe.result, field_name) for probe in probes if probe]
        return max((value for value in values if value is not None), default=None)

    def total(self, field_name: str) -> float | None:
        record = self.row.platform
        if record.queue and field_name in ("waiting", "running"):
            return None if record.error or self.is_stale else getattr(record.queue, field_name)
        readings = [replica.observation.current_metrics for replica in self.replicas]
        values = [value for metrics in readings if metrics and (value := metrics.total(field_name)) is not None]
        return sum(values) if values else None


@dataclass
class FleetSnapshot:
    now: datetime
    nodes: list[Node]
    engines: list[Engine]  # oldest first: running, recently ended, or linked to a replica
    endpoints: list[EndpointView]
    subset_of: "FleetSnapshot | None" = field(default=None, repr=False)

    @property
    def full(self) -> "FleetSnapshot":
        return self.subset_of or self

    def subset(self, *, nodes: Sequence[Node] = (), endpoints: Sequence[EndpointView] = ()) -> "FleetSnapshot":
        """Those nodes with their engines, and those endpoints. The links that it gives are still the whole fleet's."""
        node_ids = {node.id for node in nodes}
        engines = [engine for engine in self.full.engines if engine.node_id in node_ids] if nodes else []
        return FleetSnapshot(self.now, list(nodes), engines, list(endpoints), self.full)

    def release_references(self) -> None:
        """When done with it. Views refer to each other, and would keep its rows until the garbage collector came."""
        for view in self.endpoints:
            view.replicas, view.retired, view.gateway = [], [], None

    @property
    def replicas(self) -> list[ReplicaView]:
        return [replica for endpoint in self.endpoints for replica in endpoint.replicas]

    def replicas_by_engine(self) -> dict[int, ReplicaView]:
        if self.subset_of:
            return self.subset_of._by_engine
        everyone = [*self.replicas, *(replica for endpoint in self.endpoints for replica in endpoint.retired)]
        return {engine.pk: replica for replica in reversed(everyone) for engine in replica.launches}

    def replicas_on(self, node: Node) -> list[ReplicaView]:
        """Those that have it among their `nodes`."""
        return self.full._by_node.get(node.id, [])

    @cached_property
    def _by_engine(self) -> dict[int, ReplicaView]:
        return self.replicas_by_engine()

    @cached_property
    def _by_node(self) -> dict[int, list[ReplicaView]]:
        found = defaultdict(list)
        for replica in self.replicas:
            for node in replica.nodes:
                found[node.id].append(replica)
        return found


def _is_on_retired_node(instance: Instance, retired: NodesByName) -> bool:
    """A platform goes on listing it for minutes. One that it still calls ready may have lost only its agent."""
    return instance.phase is InstancePhase.FAILED and any(retired.of_member(member) for member in instance.members)


class _EngineCache:
    """The mirrored rows, each tied to the newest copy of its node."""

    def __init__(self) -> None:
        self._mirror = RowCache(Engine, attrgetter("started_at", "pk"), is_steady=True)
        self._tied: dict[int, tuple[Engine, Node, Engine]] = {}

    def read(self, wanted: Q, nodes: Mapping[int, Node]) -> dict[int, Engine]:
        earlier, tied = self._tied, {}
        for pk, row in self._mirror.read(Engine.objects.filter(wanted)).items():
            # Each query sees the database a moment later than the one before, so a row may name a parent that we lack.
            if node := nodes.get(row.node_id):
                known = earlier.get(pk)
                tied[pk] = known if known and known[0] is row and known[1] is node else (row, node, row.on(node))
        self._tied = tied
        return {pk: engine for pk, (_, _, engine) in tied.items()}


_ENGINES = _EngineCache()
ENDPOINTS = RowCache(Endpoint, attrgetter("name"), is_steady=True)
REPLICAS = RowCache(Replica, attrgetter("id"))


def load_snapshot(now: datetime) -> FleetSnapshot:
    """The fleet as it may be shown. Every state is `unknown` unless evaluation has lately confirmed it."""
    # Read first, so that it vouches for nothing newer than itself.
    evaluated_at = heartbeats.last_beat(heartbeats.EVALUATION)
    picture = load_stored_snapshot(now)
    if evaluated_at and not heartbeats.is_recent(evaluated_at, now):
        for view in picture.endpoints:
            view.row, view.is_stale = _as_stale(view.row, evaluated_at, now), True
            for server in view.servers:
                server.row = _as_stale(server.row, evaluated_at, now)
                server.row.observation = server.observation.model_copy(update={"metrics_at": None})
                server.row._state.fields_cache["endpoint"] = view.row
    return picture


def _as_stale(shared: Row, evaluated_at: datetime, now: datetime) -> Row:
    """A copy that says what its state was, and that it is no longer known."""
    row = shared.copy()
    why = "gpulse is not evaluating the fleet"
    if shared.state != State.UNKNOWN:
        row.state_since = evaluated_at
        why += f"; it was {shared.state} at {evaluated_at:%Y-%m-%d %H:%M:%S} UTC"
    row.state, row.state_reason, row.state_since = State.UNKNOWN, why, min(row.state_since, now)
    row.row_version = -shared.row_version  # so that nothing rendered from the stored row is reused for it
    return row


def load_stored_snapshot(now: datetime) -> FleetSnapshot:
    """The fleet with its states as they were last stored, however long ago. Only evaluation should want that.

    Its rows are shared with other pictures and threads, so change none. Its views are its own.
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
    for several in (of_one for of_one in launches.values() if len(of_one) > 1):
        several.sort(key=attrgetter("started_at", "id"))

    defaults, by_name = Timing.load(), NodesByName.of(nodes.values())
    views = {pk: EndpointView(row, row.timing(defaults)) for pk, row in ENDPOINTS.read().items()}
    for pk, stored in REPLICAS.read(current).items():
        if view := views.get(stored.endpoint_id):
            _add_replica(stored, view, launches[pk], by_name, retired)
    return FleetSnapshot(now, list(nodes.values()), list(engines.values()), list(views.values()))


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
    elif platform:  # one that the user took out is no longer ours to judge
        view.retired.append(replica)
