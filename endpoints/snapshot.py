"""The whole fleet at one moment, with its rows joined to each other. States, rules and pages all read this snapshot."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property, lru_cache
from operator import attrgetter

from endpoints.linking.node_names import NodesByName
from endpoints.models import Endpoint, Replica
from endpoints.observations.observation import Observation
from endpoints.probe_policy import is_probed_router
from endpoints.roles import counted_once, prefill_before_decode
from endpoints.serverless.view import ServerlessView
from endpoints.spec import Timing
from endpoints.state.stall import stall_limit
from fleet.hardware import visible_devices_variable
from fleet.models import Engine, Gpu, Node
from gpulse.clients.platforms import PLATFORMS
from gpulse.clients.platforms.base import Instance
from gpulse.clients.serving_roles import ServingRole
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import Launch, LaunchError, parse_command

_GPU_ENGINES = ("vllm", "sglang", "tgi")


@dataclass
class ReplicaView:
    """A replica's row, joined with its endpoint, its engines and its node."""

    row: Replica
    endpoint: "EndpointView" = field(repr=False)
    launches: list[Engine]  # oldest first, ended ones included
    named_node: Node | None
    instance: Instance | None = None  # the platform's description of this replica

    @property
    def observation(self) -> Observation:
        return self.row.observation

    @property
    def name(self) -> str:
        name = self.endpoint.row.name
        return f"{name} ({self.row.key})" if len(self.endpoint.replicas) > 1 else name

    @property
    def node_name(self) -> str | None:
        """Return the name of its node, as an agent or else its platform gives it."""
        if self.node:
            return self.node.name
        return (
            next((member.node or member.node_address for member in self.instance.members), None)
            if self.instance
            else None
        )

    @property
    def label(self) -> str:
        """Return what tables, charts and evidence call it."""
        return self.endpoint.replica_labels.get(self.row.key, self.row.key)

    @property
    def role(self) -> ServingRole | None:
        return ServingRole(self.row.role) if self.row.role else None

    @property
    def part(self) -> str:
        """Return the name of the part of its endpoint that it belongs to. A sole part's name is empty."""
        return (self.instance.part or "") if self.instance else self.row.role

    @property
    def engines(self) -> list[Engine]:
        return [engine for engine in self.launches if engine.ended_at is None]

    @property
    def node(self) -> Node | None:
        return self.launches[-1].node if self.launches else self.named_node

    @property
    def nodes(self) -> list[Node]:
        """Return the nodes on which the replica runs, has recently run, or is configured to run."""
        found = {launch.node_id: launch.node for launch in self.launches}
        if self.named_node:
            found.setdefault(self.named_node.id, self.named_node)
        return list(found.values())

    @property
    def runs_engine(self) -> bool:
        """Return False for a part such as a router, to which the endpoint's `engine` and `launch` do not apply."""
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
        """Return the GPU engine that the replica runs, as detected or as `launch` names it. None for other servers."""
        kind = self.endpoint.engine or (self.declared_launch or Launch()).engine
        return kind if kind in _GPU_ENGINES and self.runs_engine else None

    @property
    def gpus(self) -> list[Gpu]:
        """Return the GPUs that its processes hold or, if no agent has seen those, its pods' or its settings' GPUs."""
        if self.launches and not self.has_detached_workers:
            return [gpu for engine in self.engines for gpu in engine.node.known_gpus if gpu.uuid in engine.gpu_uuids]
        if not (self.node and self.runs_engine):
            return []
        return self._allocated_gpus(self.node) or declared_gpus(self.node, self.declared_launch or Launch())

    def _allocated_gpus(self, node: Node) -> list[Gpu]:
        """Return the whole GPUs that the node's exporter says its pods hold."""
        if not (node.is_scraped and self.instance and (cluster := self.endpoint.row.spec.kubernetes)):
            return []
        pods = {f"{cluster.namespace}/{member.name}" for member in self.instance.members}
        held = {
            uuid
            for uuid, reading in node.readings.items()
            if any(claim.holder in pods and not claim.mig_uuid for claim in reading.allocations or ())
        }
        return [gpu for gpu in node.known_gpus if gpu.uuid in held]

    @property
    def has_detached_workers(self) -> bool:
        """Return whether Ray Serve runs the GPU workers, as the raylet's children outside the engine's process tree."""
        is_ray = bool(self.endpoint.row.spec.ray_serve and self.engines)
        return is_ray and not any(engine.gpu_uuids for engine in self.engines)


@lru_cache(maxsize=1024)
def _parsed(command: str) -> Launch | None:
    """Parse a launch command, or return None if it is invalid, as a command from a platform may be."""
    try:
        return parse_command(command)
    except LaunchError:
        return None


def declared_gpus(node: Node, launch: Launch) -> list[Gpu]:
    """Return the node's GPUs that the launch would use, or none if that is uncertain."""
    gpus = node.known_gpus
    if (visible := launch.environment.get(visible_devices_variable(node, launch))) is not None:
        devices = [device.strip() for device in visible.split(",") if device.strip()]
        by_uuid = [
            gpu for device in devices for gpu in gpus if device.startswith("GPU-") and gpu.uuid.startswith(device)
        ]
        # CUDA numbers GPUs of different models fastest first, which need not be NVML's order.
        same_order = len({gpu.name for gpu in gpus}) == 1 or launch.environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        by_index = [gpu for device in devices for gpu in gpus if same_order and device == str(gpu.index)]
        return (by_uuid or by_index)[: launch.gpu_count]
    return gpus if len(gpus) == launch.gpu_count else []


@dataclass
class EndpointView:
    """An endpoint's row, joined with its replicas and its gateway."""

    row: Endpoint
    timing: Timing
    replicas: list[ReplicaView] = field(default_factory=list)
    gateway: ReplicaView | None = None
    retired: list[ReplicaView] = field(default_factory=list)  # replicas that its platform recently stopped listing
    is_stale: bool = False  # evaluation has stopped, so the endpoint's state and figures are out of date

    @property
    def servers(self) -> list[ReplicaView]:
        """Return the current replicas, the retired ones and the gateway."""
        return [*self.replicas, *self.retired, self.gateway] if self.gateway else self.replicas + self.retired

    @property
    def probed(self) -> list[ReplicaView]:
        """Return the counted replicas that gpulse reaches directly, or else the gateway."""
        reached = [
            replica for replica in self.counted(self.replicas) if replica.observation.healthy_at or not replica.instance
        ]
        return reached or [*filter(None, [self.gateway])]

    def counted(self, replicas: list[ReplicaView]) -> list[ReplicaView]:
        """Return these replicas, without those whose requests the decode replicas count too."""
        if not any(replica.row.role for replica in replicas):
            return replicas
        ids = {replica.row.pk for replica in counted_once(self.replicas + self.retired, attrgetter("role"))}
        return [replica for replica in replicas if replica.row.pk in ids]

    @cached_property
    def replica_labels(self) -> dict[str, str]:
        """Return a name for each replica's key: its node, with its first GPU if the node is shared, or else the key."""
        per_node = Counter(replica.node_name for replica in self.replicas)
        labels = {self.gateway.row.key: "gateway"} if self.gateway else {}
        for replica in self.replicas:
            if (node := replica.node_name) and per_node[node] == 1:
                labels[replica.row.key] = node
            else:
                gpus = replica.gpus
                labels[replica.row.key] = f"{gpus[0].node.name} {gpus[0].label}" if gpus else replica.row.key
        counts = Counter(labels.values())
        return {key: label if counts[label] == 1 else key for key, label in labels.items()}

    @property
    def has_unseen_replica(self) -> bool:
        """Return whether a replica's node is unknown, and no platform describes that replica."""
        return any(not (replica.node or replica.instance) for replica in self.replicas)

    @property
    def is_split(self) -> bool:
        """Return whether its prefill and decode run on different replicas."""
        return any(replica.row.role in (ServingRole.PREFILL, ServingRole.DECODE) for replica in self.replicas)

    @property
    def added_prefill(self) -> list[ReplicaView]:
        """Return the prefill replicas, current or retired, whose TTFT is added to that of the `probed` replicas."""
        if not self.is_split or any(replica.row.is_gateway for replica in self.probed):
            return []
        replicas = self.replicas + self.retired
        added = prefill_before_decode([replica.row for replica in replicas], self.row.spec.engine)
        return [replica for replica in replicas if replica.row in added]

    @property
    def probed_routers(self) -> list[ReplicaView]:
        """Return the gateway and routers that take the generation probes in place of the replicas behind them."""
        return [server for server in (*self.replicas, self.gateway) if server and is_probed_router(server.row)]

    @cached_property
    def serverless(self) -> ServerlessView | None:
        return ServerlessView.of(self.row, self.timing)

    @property
    def stuck_after(self) -> timedelta:
        """Return how long it may usually make no progress before it is `stuck`."""
        return self.timing.stuck_after if self.row.spec.runpod else stall_limit(self.timing)

    @property
    def platform_title(self) -> str | None:
        name = self.row.spec.platform_name
        return PLATFORMS[name].title if name else None

    @property
    def config_format(self) -> ConfigFormat | None:
        """Return the config format in which this endpoint's fixes are written, or None to infer it from each log."""
        snapshot = self.row.platform.snapshot
        return self.row.spec.fixes_as or (snapshot.form if snapshot else None)

    @property
    def engine(self) -> str | None:
        detected = (replica.observation.identity.engine for replica in self.probed if replica.observation.identity)
        seen_by_agents = (engine.details.kind for replica in self.replicas for engine in replica.launches)
        launches = (
            replica.declared_launch for replica in self.replicas if replica.instance and replica.instance.launch
        )
        launched = next(
            (launch.engine for launch in (*launches, self.serverless and self.serverless.launch) if launch), None
        )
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
        """Return the highest of this latency among the replicas' last probes. An unanswered probe has no latency."""
        probes = [
            replica.observation.last_probe
            for replica in (*self.probed, *self.probed_routers)
            if replica.observation.is_answering and not self.is_stale
        ]
        values: list[float | None] = [getattr(probe.result, field_name) for probe in probes if probe]
        return max((value for value in values if value is not None), default=None)

    def total(self, field_name: str) -> float | None:
        """Return the sum of this metric over the replicas, or the count in a serverless endpoint's queue.

        A request can be in both roles at once, so of a disaggregated endpoint it is the greater of the roles' sums.
        """
        record = self.row.platform
        if record.queue and field_name in ("waiting", "running"):
            return None if record.error or self.is_stale else getattr(record.queue, field_name)
        sums: dict[str, float] = defaultdict(int)
        for replica in self.replicas:
            if (metrics := replica.observation.current_metrics) and (value := metrics.total(field_name)) is not None:
                sums[replica.row.role] += value
        return max(sums.values(), default=None)


@dataclass
class FleetSnapshot:
    """The nodes, engines and endpoints at one moment, joined to each other."""

    now: datetime
    nodes_by_id: Mapping[int, Node]  # in order of name
    nodes_by_name: NodesByName
    engines: list[Engine]  # oldest first: running, recently ended, or linked to a replica
    endpoints: list[EndpointView]

    @cached_property
    def nodes(self) -> list[Node]:
        return list(self.nodes_by_id.values())

    def nodes_with_ids(self, ids: Set[int | None]) -> list[Node]:
        """Return those of the nodes that exist, in order of name."""
        return sorted(filter(None, (self.nodes_by_id.get(pk or 0) for pk in ids)), key=attrgetter("name"))

    def release_references(self) -> None:
        """Break the cycles between the views, so that their rows are freed without the garbage collector."""
        for view in self.endpoints:
            view.replicas, view.retired, view.gateway = [], [], None

    @property
    def replicas(self) -> list[ReplicaView]:
        return [replica for endpoint in self.endpoints for replica in endpoint.replicas]

    def replicas_by_engine(self) -> dict[int, ReplicaView]:
        """Return the replica that each linked engine serves or served, by the engine's id."""
        return self._by_engine

    def replicas_on(self, node: Node) -> list[ReplicaView]:
        """Return the replicas that have this node among their `nodes`."""
        return self._by_node.get(node.id, [])

    def engines_on(self, node: Node) -> list[Engine]:
        return self._engines_by_node.get(node.id, [])

    @cached_property
    def _by_engine(self) -> dict[int, ReplicaView]:
        replicas = [*self.replicas, *(replica for endpoint in self.endpoints for replica in endpoint.retired)]
        return {engine.id: replica for replica in reversed(replicas) for engine in replica.launches}

    @cached_property
    def _engines_by_node(self) -> dict[int, list[Engine]]:
        found = defaultdict(list)
        for engine in self.engines:
            found[engine.node_id].append(engine)
        return found

    @cached_property
    def _by_node(self) -> dict[int, list[ReplicaView]]:
        found = defaultdict(list)
        for replica in self.replicas:
            for node in replica.nodes:
                found[node.id].append(replica)
        return found
