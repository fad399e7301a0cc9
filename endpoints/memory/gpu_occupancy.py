"""Joins each GPU's readings with the engines on it and their settings, for `gpulse.diagnosis.mismatch`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from endpoints.snapshot import FleetSnapshot, ReplicaView
from fleet.memory_pools import MemoryPool, pools_of
from fleet.models import Engine, Gpu, Node
from fleet.naming import describe_engine, describe_process
from gpulse.clients.metrics import Metrics
from gpulse.diagnosis.accounting import EXTENSIBLE_KV_CACHE, accounting_for, has_explicit_kv_size
from gpulse.diagnosis.budget import GpuMemoryUsage, GpuTenant, MemoryHolder
from gpulse.diagnosis.launch import UTILIZATION, Launch
from gpulse.protocol import report as schema


@dataclass(frozen=True)
class Occupant:
    """An engine that an agent has seen, or a replica that only its `node` setting places on a node."""

    subject: str
    tenant: GpuTenant
    engine: Engine | None
    replica: ReplicaView | None

    @property
    def gpus(self) -> list[Gpu]:
        if self.engine and not (self.replica and self.replica.has_detached_workers):
            return [gpu for gpu in self.engine.node.known_gpus if gpu.uuid in self.engine.gpu_uuids]
        return self.replica.gpus if self.replica else []

    @property
    def metrics(self) -> Metrics | None:
        return (
            self.replica.observation.metrics
            if self.replica and _metrics_are_current(self.engine, self.replica)
            else None
        )


@dataclass(frozen=True)
class GpuOccupancy:
    """One memory pool of a GPU, with the engines that share it."""

    gpu: Gpu
    usage: GpuMemoryUsage
    occupants: list[Occupant]


OccupiedPools = list[tuple[MemoryPool, list[Occupant]]]


def engine_subject(node_id: int, slot: str) -> str:
    return f"engine:{node_id}:{slot}"


def replica_subject(replica: ReplicaView) -> str:
    return f"replica:{replica.row.pk}"


def occupants(fleet: FleetSnapshot) -> list[Occupant]:
    """Return the running engines, oldest first, and then the replicas that no agent has seen."""
    return occupants_among(fleet.engines, fleet.replicas, fleet.replicas_by_engine())


def occupants_among(
    engines: Iterable[Engine], replicas: Iterable[ReplicaView], owners: Mapping[int, ReplicaView]
) -> list[Occupant]:
    """Return the occupants among these engines and replicas. `owners` gives each engine's replica, by engine id."""
    found = []
    for engine in engines:
        if engine.ended_at is None:
            owner = owners.get(engine.pk)
            tenant = _tenant(engine.launch_id, owner.name if owner else describe_engine(engine.details), engine, owner)
            found.append(Occupant(engine_subject(engine.node_id, engine.slot), tenant, engine, owner))
    for replica in replicas:
        if not replica.launches and replica.named_node and replica.engine_kind:
            subject = replica_subject(replica)
            found.append(Occupant(subject, _tenant(subject, replica.name, None, replica), None, replica))
    return found


def occupied_pools(fleet: FleetSnapshot, all_occupants: list[Occupant]) -> Iterator[tuple[Node, OccupiedPools]]:
    """Yield each live node with its memory pools that have an engine in them. Unified memory is left out."""
    by_node: dict[int, dict[str, list[Occupant]]] = defaultdict(lambda: defaultdict(list))
    for occupant in all_occupants:
        for gpu in occupant.gpus:
            by_node[gpu.node_id][gpu.uuid].append(occupant)
    for node in fleet.nodes:
        if (by_gpu := by_node.get(node.id)) and node.is_live(fleet.now):
            yield (
                node,
                [
                    (pool, here)
                    for gpu in node.known_gpus
                    if gpu.uuid in by_gpu
                    for pool in pools_of(gpu)
                    if not pool.is_unified
                    and (here := [occupant for occupant in by_gpu[gpu.uuid] if pool.may_host(occupant.tenant.id)])
                ],
            )


def occupancy_of(pool: MemoryPool, here: list[Occupant]) -> GpuOccupancy:
    measured = [_with_held_bytes(occupant, pool) for occupant in here]
    return GpuOccupancy(pool.gpu, _gpu_usage(pool, [occupant.tenant for occupant in measured]), measured)


def _gpu_usage(pool: MemoryPool, tenants: list[GpuTenant]) -> GpuMemoryUsage:
    names = {tenant.id: tenant.name for tenant in tenants}
    holders = None if pool.processes is None else [_holder(process, names) for process in pool.processes]
    return GpuMemoryUsage(pool.name, pool.total_bytes, pool.reserved_bytes, pool.used_bytes, holders, tenants)


def _holder(process: schema.GpuProcess, engine_names: dict[str, str]) -> MemoryHolder:
    name = describe_process(process)
    if process.engine_id in engine_names:
        name = f"the engine {engine_names[process.engine_id]}, as {name}"
    return MemoryHolder(name, process.memory_used_bytes, process.engine_id, bool(process.orphaned))


def _with_held_bytes(occupant: Occupant, pool: MemoryPool) -> Occupant:
    return replace(occupant, tenant=replace(occupant.tenant, held_bytes=pool.held_by(occupant.tenant.id)))


def _metrics_are_current(engine: Engine | None, replica: ReplicaView | None) -> bool:
    """Return whether the replica's metrics were read after this launch began, and so do not describe an earlier one."""
    read_at = replica.observation.metrics_at if replica else None
    return bool(read_at and (engine is None or read_at > engine.started_at))


def _capability(engine: Engine | None, replica: ReplicaView | None) -> str | None:
    """Return the compute capability of the engine's first GPU."""
    gpus = [gpu for gpu in engine.node.known_gpus if gpu.uuid in engine.gpu_uuids] if engine else []
    gpus = gpus or (replica.gpus if replica else [])
    return next((gpu.reading.compute_capability for gpu in gpus if gpu.reading), None)


def _tenant(tenant_id: str, name: str, engine: Engine | None, replica: ReplicaView | None) -> GpuTenant:
    """Merge what is known of an engine's settings.

    The order of precedence is the running process's command line, its metrics, and then the endpoint's `launch`
    setting.
    """
    observation = replica.observation if replica else None
    is_current = _metrics_are_current(engine, replica)
    metrics = observation.metrics if observation and is_current else None
    is_complete = engine is not None and engine.details.flags_complete
    declared = replica.declared_launch if replica and not is_complete else None
    kind = engine.details.kind if engine else (replica and replica.engine_kind) or "vllm"
    if declared and declared.engine != kind:
        declared = None
    running, configured = engine.launch if engine else Launch(), declared or Launch()
    flags, environment = {**configured.flags, **running.flags}, {**configured.environment, **running.environment}
    launch = Launch(running.model or configured.model, flags, environment, kind, configured.has_unknown_arguments)

    sources = [
        (running.utilization, "its command line"),
        (metrics.memory_utilization if metrics else None, "its metrics"),
        (configured.utilization, "its launch setting"),
    ]
    setting, source = next(((value, source) for value, source in sources if value is not None), (None, ""))
    is_declared = declared is not None and declared.is_complete
    is_unset = (is_complete or is_declared) and launch.value(UTILIZATION) is None
    served_version = (
        observation.identity.version
        if observation and observation.identity and observation.identity.engine == kind
        else None
    )
    own_version = (
        (engine.details.version if engine else None)
        or (replica and replica.instance and replica.instance.version)
        or None
    )
    version = (served_version or own_version) if is_current else (own_version or served_version)
    # vLLM may turn the extensible KV cache off as it starts, which only its metrics show.
    is_extensible = metrics.cache_settings.get(EXTENSIBLE_KV_CACHE) if metrics else None
    started_as = launch.changed({EXTENSIBLE_KV_CACHE: is_extensible}) if is_extensible else launch
    return GpuTenant(
        id=tenant_id,
        name=name,
        setting=setting,
        setting_source=source,
        settings_known=setting is not None or is_unset,
        version=version,
        accounting=accounting_for(version, started_as, _capability(engine, replica)),
        explicit_kv=has_explicit_kv_size(launch) or bool(metrics and metrics.kv_size_is_explicit),
        eager=bool(launch.switch("enforce-eager")),
        asleep=bool(metrics and metrics.asleep),
        engine=kind,
        launch=launch,
    )
