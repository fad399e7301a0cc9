"""Finds who holds a card or a slice."""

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
_RESTART_WINDOW = timedelta(minutes=10)  # twice Kubernetes' longest back-off


class HolderFinder:
    def __init__(self, picture: FleetSnapshot, idle_after: timedelta) -> None:
        self._now = picture.now
        self._replicas = picture.replicas_by_engine()
        self._engines: dict[tuple[int, str], list[Engine]] = defaultdict(list)
        self._declared: dict[str, list[ReplicaView]] = defaultdict(list)
        self._crashed: dict[str, ReplicaView] = {}
        for engine in picture.engines:
            for uuid in engine.gpu_uuids if engine.ended_at is None else ():
                self._engines[engine.node_id, uuid].append(engine)
        for replica in picture.replicas:
            self._note_unseen(replica)
        with_other_programs = (
            (node, reading)
            for node in picture.nodes
            for reading in node.listed_gpus
            if any(not self._is_an_engines(node.pk, reading, one) for one in reading.processes or [])
        )
        replicas = (*picture.replicas, *self._replicas.values())
        self._activity = activity_of(replicas, with_other_programs, picture.now, idle_after)

    def _note_unseen(self, replica: ReplicaView) -> None:
        if not replica.launches or replica.has_detached_workers:
            for gpu in replica.gpus if replica.row.state != State.DOWN else ():
                self._declared[gpu.uuid].append(replica)
        elif not replica.engines:
            last = replica.launches[-1]
            if last.ended_at and self._now - last.ended_at < _RESTART_WINDOW and not last.was_stopped:
                self._crashed |= dict.fromkeys(last.gpu_uuids, replica)

    def _is_an_engines(self, node_id: int, reading: schema.Gpu, process: schema.GpuProcess) -> bool:
        return any(engine.launch_id == process.engine_id for engine in self._engines[node_id, reading.uuid])

    def seat(self, gpu: Gpu, reading: schema.Gpu, pool: MemoryPool | None, doubt: str | None) -> GpuSlot:
        processes = (pool.processes if pool else reading.processes) or []
        rest = [one for one in processes if not self._is_an_engines(gpu.node_id, reading, one)]
        background = [one for one in rest if is_background(one, processes)]
        rest = [one for one in rest if one not in background]
        unlisted_bytes = _unlisted_bytes(pool, processes)
        holders = list(self._engines_on(gpu, pool))
        if (declared := self._declared[gpu.uuid]) and (rest or unlisted_bytes) and not (pool and pool.slice_name):
            holders += [self._of_replica(replica, None) for replica in declared]
        else:
            holders += [self._of_process(one, gpu, is_beside_engine=bool(holders)) for one in rest]
        if unlisted_bytes and not holders:
            reason = f"holds {describe_size(unlisted_bytes)}, and the node does not list it"
            holders.append(GpuHolder("an unnamed program", GpuUse.UNKNOWN, reason, unlisted_bytes))
        allocations = allocations_on(reading, pool)
        holders = _with_allocations(holders or list(self._awaited(gpu, pool)), allocations)
        if pool is None or pool.used_bytes is None:
            doubt = "its memory cannot be read"
        elif doubt:
            doubt = f"it may be allocated: {doubt}"
        allocated_to = describe_allocation(allocations[0]) if allocations else None
        return GpuSlot(pool, holders, allocated_to, doubt, sum(one.memory_used_bytes or 0 for one in background))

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

    def _awaited(self, gpu: Gpu, pool: MemoryPool | None) -> Iterator[GpuHolder]:
        """Between two tries of a crash loop its card is empty, and yet spoken for."""
        if (replica := self._crashed.get(gpu.uuid)) and not (pool and pool.slice_name):
            ago = describe_duration(self._now - (replica.launches[-1].ended_at or self._now))
            yield GpuHolder(
                replica.name, GpuUse.IDLE, f"ended here {ago} ago, and may restart", 0, replica.endpoint.row.name
            )


def _with_allocations(holders: list[GpuHolder], allocations: Sequence[schema.Allocation]) -> list[GpuHolder]:
    return holders or [
        GpuHolder(describe_allocation(one), GpuUse.IDLE, "has it allocated, with nothing on it", 0, user=one.user)
        for one in allocations
    ]


def _unlisted_bytes(pool: MemoryPool | None, processes: Sequence[schema.GpuProcess]) -> int:
    """What is in use beyond the listed processes, if that is enough for a program to be there."""
    if pool is None or pool.used_bytes is None or pool.is_unified:
        return 0
    rest = pool.used_bytes - sum(one.memory_used_bytes or 0 for one in processes)
    # Older drivers count their own reserve as used. Beside a desktop, much of the screen's memory is nobody's.
    usual = round(_USUAL_RESERVED_SHARE * pool.total_bytes) if pool.reserved_bytes is None else 0
    return rest if rest > usual + (GIB if processes else _NEGLIGIBLE_BYTES) else 0
