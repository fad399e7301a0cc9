"""Finds the engines, processes and scheduler jobs that hold a GPU or a MIG slice."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta

from endpoints.models import State
from endpoints.snapshot import FleetSnapshot, ReplicaView
from fleet.memory_pools import MemoryPool
from fleet.models import Engine, Gpu
from fleet.naming import describe_engine, describe_process
from gpulse.capacity.allocation.idleness import activity_of, classify_process, classify_replica, is_background
from gpulse.capacity.allocation.schedulers import allocations_on, describe_allocation
from gpulse.capacity.allocation.types import GpuHolder, GpuSlot, GpuUse
from gpulse.common.durations import describe_duration
from gpulse.common.sizes import GIB, MIB, describe_size
from gpulse.protocol import report as schema

_NEGLIGIBLE_BYTES = 256 * MIB  # less than a CUDA context
_USUAL_RESERVED_SHARE = 0.012
_RESTART_WINDOW = timedelta(minutes=10)  # how long a crashed replica keeps its GPU: twice Kubernetes' longest back-off


class HolderFinder:
    def __init__(self, snapshot: FleetSnapshot, idle_after: timedelta) -> None:
        self._now = snapshot.now
        self._replicas = snapshot.replicas_by_engine()
        self._engines: dict[tuple[int, str], list[Engine]] = defaultdict(list)
        self._declared: dict[str, list[ReplicaView]] = defaultdict(list)
        self._crashed: dict[str, ReplicaView] = {}
        for engine in snapshot.engines:
            for uuid in engine.gpu_uuids if engine.ended_at is None else ():
                self._engines[engine.node_id, uuid].append(engine)
        for replica in snapshot.replicas:
            self._record_without_engine(replica)
        with_other_programs = (
            (node, reading)
            for node in snapshot.nodes
            for reading in node.listed_gpus
            if any(not self._is_engine_process(node.pk, reading, process) for process in reading.processes or [])
        )
        replicas = (*snapshot.replicas, *self._replicas.values())
        self._activity = activity_of(replicas, with_other_programs, snapshot.now, idle_after)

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

    def _is_engine_process(self, node_id: int, reading: schema.Gpu, process: schema.GpuProcess) -> bool:
        return any(engine.launch_id == process.engine_id for engine in self._engines[node_id, reading.uuid])

    def slot_of(self, gpu: Gpu, reading: schema.Gpu, pool: MemoryPool | None, doubt: str | None) -> GpuSlot:
        """Return the GPU or MIG slice with its holders.

        `doubt` is the reason, if any, why a scheduler may have allocated the GPU even though it is empty.
        """
        processes = (pool.processes if pool else reading.processes) or []
        rest = [process for process in processes if not self._is_engine_process(gpu.node_id, reading, process)]
        background = [process for process in rest if is_background(process, processes)]
        rest = [process for process in rest if process not in background]
        unlisted_bytes = _unlisted_bytes(pool, processes)
        holders = list(self._engines_on(gpu, pool))
        if (declared := self._declared[gpu.uuid]) and (rest or unlisted_bytes) and not (pool and pool.slice_name):
            holders += [self._of_replica(replica, None) for replica in declared]
        else:
            holders += [self._of_process(process, gpu, is_beside_engine=bool(holders)) for process in rest]
        if unlisted_bytes and not holders:
            reason = f"holds {describe_size(unlisted_bytes)}, and the node does not list it"
            holders.append(GpuHolder("an unnamed program", GpuUse.UNKNOWN, reason, unlisted_bytes))
        allocations = allocations_on(reading, pool)
        holders = _with_allocations(holders or list(self._crashed_holder(gpu, pool)), allocations)
        if pool is None or pool.used_bytes is None:
            doubt = "its memory cannot be read"
        elif doubt:
            doubt = f"it may be allocated: {doubt}"
        allocated_to = describe_allocation(allocations[0]) if allocations else None
        return GpuSlot(
            pool, holders, allocated_to, doubt, sum(process.memory_used_bytes or 0 for process in background)
        )

    def _engines_on(self, gpu: Gpu, pool: MemoryPool | None) -> Iterator[GpuHolder]:
        for engine in self._engines[gpu.node_id, gpu.uuid]:
            if pool is None or pool.may_host(engine.launch_id):
                replica, held = self._replicas.get(engine.pk), pool.held_by(engine.launch_id) if pool else None
                holder = (
                    self._of_replica(replica, held)
                    if replica
                    else GpuHolder(describe_engine(engine.details), *classify_replica(None, self._activity), held)
                )
                yield replace(holder, user=engine.details.user, engine_id=engine.launch_id)

    def _of_replica(self, replica: ReplicaView, held_bytes: int | None) -> GpuHolder:
        return GpuHolder(
            replica.name, *classify_replica(replica, self._activity), held_bytes, replica.endpoint.row.name
        )

    def _of_process(self, process: schema.GpuProcess, gpu: Gpu, *, is_beside_engine: bool) -> GpuHolder:
        use, reason = classify_process(process, gpu, self._activity, is_beside_engine=is_beside_engine)
        return GpuHolder(describe_process(process), use, reason, process.memory_used_bytes, user=process.user)

    def _crashed_holder(self, gpu: Gpu, pool: MemoryPool | None) -> Iterator[GpuHolder]:
        """Yield the replica that recently crashed on this GPU, so that the GPU does not look free in a crash loop."""
        if (replica := self._crashed.get(gpu.uuid)) and not (pool and pool.slice_name):
            ago = describe_duration(self._now - (replica.launches[-1].ended_at or self._now))
            yield GpuHolder(
                replica.name, GpuUse.IDLE, f"ended here {ago} ago, and may restart", 0, replica.endpoint.row.name
            )


def _with_allocations(holders: list[GpuHolder], allocations: Sequence[schema.Allocation]) -> list[GpuHolder]:
    """Return the holders or, if there are none, an idle holder for each scheduler allocation."""
    return holders or [
        GpuHolder(
            describe_allocation(allocation),
            GpuUse.IDLE,
            "has it allocated, with nothing on it",
            0,
            user=allocation.user,
        )
        for allocation in allocations
    ]


def _unlisted_bytes(pool: MemoryPool | None, processes: Sequence[schema.GpuProcess]) -> int:
    """Return the memory in use beyond the listed processes, or 0 if it is too little to be a program."""
    if pool is None or pool.used_bytes is None or pool.is_unified:
        return 0
    rest = pool.used_bytes - sum(process.memory_used_bytes or 0 for process in processes)
    # Allow for memory that no program holds: older drivers count their own reserved memory as used, and much of a
    # desktop's memory belongs to no process.
    usual = round(_USUAL_RESERVED_SHARE * pool.total_bytes) if pool.reserved_bytes is None else 0
    return rest if rest > usual + (GIB if processes else _NEGLIGIBLE_BYTES) else 0
