"""Finds the engines, processes and scheduler jobs that hold a GPU or a MIG slice."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta

from endpoints.models import State
from endpoints.snapshot import FleetSnapshot, ReplicaView
from fleet.memory_pools import MemoryPool, pools_of
from fleet.models import Engine, Node
from fleet.naming import describe_engine, describe_process
from gpulse.capacity.allocation.idleness import (
    UseAndReason,
    activity_of,
    classify_process,
    classify_replica,
    is_background,
)
from gpulse.capacity.allocation.schedulers import allocations_on, describe_allocation
from gpulse.capacity.allocation.types import GpuHolder, GpuSlot, GpuUse
from gpulse.common.durations import describe_duration
from gpulse.common.sizes import GIB, MIB, describe_size
from gpulse.protocol import report as schema

_NEGLIGIBLE_BYTES = 256 * MIB  # less than a CUDA context
_USUAL_RESERVED_SHARE = 0.012
_RESTART_WINDOW = timedelta(minutes=10)  # how long a crashed replica keeps its GPU: twice Kubernetes' longest back-off


class HolderFinder:
    def __init__(self, snapshot: FleetSnapshot, nodes: Sequence[Node], idle_after: timedelta) -> None:
        self._now = snapshot.now
        self._replicas = snapshot.replicas_by_engine()
        self._engines: dict[int, list[Engine]] = defaultdict(list)  # the running engines, by node id
        self._declared: dict[str, list[ReplicaView]] = defaultdict(list)
        self._crashed: dict[str, ReplicaView] = {}
        self._replica_uses: dict[int, UseAndReason] = {}
        for engine in snapshot.engines:
            if engine.ended_at is None:
                self._engines[engine.node_id].append(engine)
        for replica in snapshot.replicas:
            self._record_without_engine(replica)
        replicas = (*snapshot.replicas, *self._replicas.values())
        self._activity = activity_of(replicas, self._with_other_programs(nodes), snapshot.now, idle_after)

    def _with_other_programs(self, nodes: Sequence[Node]) -> Iterator[tuple[Node, schema.Gpu]]:
        """Yield the readings of the GPUs that have a process that belongs to no engine on them."""
        for node in nodes:
            engines = self._engines_by_gpu(node)
            for reading in node.listed_gpus:
                if _other_processes(reading.processes, engines.get(reading.uuid, ())):
                    yield node, reading

    def _engines_by_gpu(self, node: Node) -> dict[str, list[Engine]]:
        by_gpu = defaultdict(list)
        for engine in self._engines[node.id]:
            for uuid in engine.gpu_uuids:
                by_gpu[uuid].append(engine)
        return by_gpu

    def _record_without_engine(self, replica: ReplicaView) -> None:
        """Record the GPUs of a replica that has no engine process on them.

        Either the replica is only declared to run on those GPUs, or its engine crashed there recently.
        """
        if not replica.launches or replica.has_detached_workers:
            for gpu in replica.gpus if replica.row.state != State.DOWN else ():
                self._declared[gpu.uuid].append(replica)
        elif not replica.engines:
            last = replica.launches[-1]
            if last.ended_at and self._now - last.ended_at < _RESTART_WINDOW and not last.was_stopped:
                self._crashed |= dict.fromkeys(last.gpu_uuids, replica)

    def slots_on(self, node: Node, doubt: str | None) -> list[list[GpuSlot]]:
        """Return the slots of each of the node's GPUs, with their holders. A GPU with no reading has none.

        `doubt` is the reason, if any, why a scheduler may have allocated a GPU even though it is empty.
        """
        engines, readings = self._engines_by_gpu(node), node.readings
        return [
            [self._slot(node, reading, pool, engines.get(gpu.uuid, ()), doubt) for pool in pools_of(gpu) or (None,)]
            if (reading := readings.get(gpu.uuid))
            else []
            for gpu in node.known_gpus
        ]

    def _slot(
        self, node: Node, reading: schema.Gpu, pool: MemoryPool | None, engines: Sequence[Engine], doubt: str | None
    ) -> GpuSlot:
        processes, is_slice = (pool.processes if pool else reading.processes) or [], bool(pool and pool.slice_name)
        programs, desktop_bytes = [], 0
        for process in _other_processes(processes, engines):
            if is_background(process, processes):
                desktop_bytes += process.memory_used_bytes or 0
            else:
                programs.append(process)
        holders = [self._of_engine(engine, pool) for engine in engines if not pool or pool.may_host(engine.launch_id)]
        declared = None if is_slice else self._declared.get(reading.uuid)
        if declared and (programs or _unlisted_bytes(pool, processes)):
            holders += [self._of_replica(replica, None) for replica in declared]
        elif programs:
            holders += [
                self._of_process(process, node, reading, is_beside_engine=bool(holders)) for process in programs
            ]
        if not holders and (unlisted_bytes := _unlisted_bytes(pool, processes)):
            reason = f"holds {describe_size(unlisted_bytes)}, and the node does not list it"
            holders.append(GpuHolder("an unnamed program", GpuUse.UNKNOWN, reason, unlisted_bytes))
        allocations = allocations_on(reading, pool)
        if not holders:
            crashed = None if is_slice else self._crashed.get(reading.uuid)
            holders = [self._of_crashed(crashed)] if crashed else list(map(_of_allocation, allocations))
        if pool is None or pool.used_bytes is None:
            doubt = "its memory cannot be read"
        elif doubt:
            doubt = f"it may be allocated: {doubt}"
        allocated_to = describe_allocation(allocations[0]) if allocations else None
        return GpuSlot(pool, holders, allocated_to, doubt, desktop_bytes)

    def _of_engine(self, engine: Engine, pool: MemoryPool | None) -> GpuHolder:
        replica, held = self._replicas.get(engine.id), pool.held_by(engine.launch_id) if pool else None
        if replica:
            holder = self._of_replica(replica, held)
        else:
            holder = GpuHolder(describe_engine(engine.details), *classify_replica(None, self._activity), held)
        holder.user, holder.engine_id = engine.details.user, engine.launch_id
        return holder

    def _of_replica(self, replica: ReplicaView, held_bytes: int | None) -> GpuHolder:
        if (pk := replica.row.id) not in self._replica_uses:
            self._replica_uses[pk] = classify_replica(replica, self._activity)
        return GpuHolder(replica.name, *self._replica_uses[pk], held_bytes, replica.endpoint.row.name)

    def _of_process(
        self, process: schema.GpuProcess, node: Node, reading: schema.Gpu, *, is_beside_engine: bool
    ) -> GpuHolder:
        use, reason = classify_process(process, node, reading, self._activity, is_beside_engine=is_beside_engine)
        return GpuHolder(describe_process(process), use, reason, process.memory_used_bytes, None, process.user)

    def _of_crashed(self, replica: ReplicaView) -> GpuHolder:
        """Return a replica that recently crashed as a holder, so that its GPU does not look free in a crash loop."""
        ago = describe_duration(self._now - (replica.launches[-1].ended_at or self._now))
        reason = f"ended here {ago} ago, and may restart"
        return GpuHolder(replica.name, GpuUse.IDLE, reason, 0, replica.endpoint.row.name)


def _other_processes(
    processes: Sequence[schema.GpuProcess] | None, engines: Sequence[Engine]
) -> Sequence[schema.GpuProcess]:
    """Return the processes that belong to none of the engines."""
    others = processes or ()
    for engine in engines:
        others = [process for process in others if process.engine_id != engine.launch_id]
    return others


def _of_allocation(allocation: schema.Allocation) -> GpuHolder:
    reason = "has it allocated, with nothing on it"
    return GpuHolder(describe_allocation(allocation), GpuUse.IDLE, reason, 0, user=allocation.user)


def _unlisted_bytes(pool: MemoryPool | None, processes: Sequence[schema.GpuProcess]) -> int:
    """Return the memory in use beyond the listed processes, or 0 if it is too little to be a program."""
    if pool is None or pool.used_bytes is None or pool.is_unified:
        return 0
    rest = pool.used_bytes
    for process in processes:
        rest -= process.memory_used_bytes or 0
    # Allow for memory that no program holds: older drivers count their own reserved memory as used, and much of a
    # desktop's memory belongs to no process.
    usual = round(_USUAL_RESERVED_SHARE * pool.total_bytes) if pool.reserved_bytes is None else 0
    return rest if rest > usual + (GIB if processes else _NEGLIGIBLE_BYTES) else 0
