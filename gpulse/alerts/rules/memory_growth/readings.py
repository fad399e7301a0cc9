"""Reads from a node's report how much memory each engine holds, and how much is free under its nearest limit."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

from fleet.memory_pools import MemoryPool, pools_of
from fleet.models import Node
from gpulse.protocol import report as schema

_RAY_WORKER_TITLE = "ray::RayWorker"  # vLLM's RayWorkerWrapper and RayWorkerProc


class Limit(StrEnum):
    GPU = "gpu"
    CGROUP = "cgroup"
    HOST = "host"
    UNIFIED = "unified"


class MemoryReading(NamedTuple):
    key: str  # names the series of readings, and differs between launches
    engine_id: str | None  # None for the RAM of a whole node, whose agent does not say what each engine holds
    held_bytes: int
    free_bytes: int
    limit: Limit
    limit_bytes: int
    place: str = ""  # the GPU or MIG instance, as in "gpu-1 GPU 0"
    gpu_uuid: str | None = None
    overhead_bytes: int | None = None  # the rest of the memory in use, if the engine has a whole GPU to itself


def ray_workers(report: schema.Report) -> dict[str, frozenset[int]]:
    """Return the pids of the GPU workers that the raylet runs for an engine, outside its process tree, by engine id.

    Nothing in a report says whose they are. They are attributed only if a single vLLM engine on the node holds no GPU.
    """
    processes = [process for gpu in report.gpus for process in gpu.processes or ()]
    holders = {process.engine_id for process in processes}
    candidates = [engine.id for engine in report.engines if engine.kind == "vllm" and engine.id not in holders]
    pids = (p.pid for p in processes if p.engine_id is None and (p.name or "").startswith(_RAY_WORKER_TITLE))
    return {candidates[0]: frozenset(pids)} if len(candidates) == 1 else {}


def memory_readings(
    node: Node, report: schema.Report, workers: Mapping[str, frozenset[int]], *, with_gpus: bool
) -> Iterator[MemoryReading]:
    """Yield the readings of the node's engines. Without `with_gpus`, yield only those of host memory."""
    pools = [pool for gpu in node.known_gpus for pool in pools_of(gpu)] if with_gpus else []
    if owners := {pid: engine_id for engine_id, pids in workers.items() for pid in pids}:
        pools = [_with_owners(pool, owners) for pool in pools]
    measured = {memory.engine_id: memory for memory in report.engine_memory or ()}
    unified: dict[str, int] = {}
    for pool in pools:
        for engine_id in {process.engine_id for process in pool.processes or ()}:
            if engine_id is None or (held := pool.held_by(engine_id)) is None or pool.used_bytes is None:
                continue
            if pool.is_unified:
                unified[engine_id] = held
            if not (pool.is_unified and engine_id in measured):
                yield _gpu_reading(pool, engine_id, held, pool.used_bytes)
    total, available = report.host.memory_total_bytes, report.host.memory_available_bytes
    if not total or available is None:
        return
    limit = Limit.UNIFIED if pools and pools[0].is_unified else Limit.HOST
    for engine_id, memory in measured.items():
        held = memory.anonymous_bytes + unified.get(engine_id, 0)
        reading = MemoryReading(engine_id, engine_id, held, available, limit, total)
        if memory.cgroup_limit_bytes and memory.cgroup_used_bytes is not None:
            free = max(0, memory.cgroup_limit_bytes - memory.cgroup_used_bytes)
            if free < available:
                reading = MemoryReading(engine_id, engine_id, held, free, Limit.CGROUP, memory.cgroup_limit_bytes)
        yield reading
    if report.engines and not measured:
        key = " ".join(["node", *sorted(engine.id for engine in report.engines)])
        yield MemoryReading(key, None, total - available - sum(unified.values()), available, limit, total)


def _with_owners(pool: MemoryPool, owners: Mapping[int, str]) -> MemoryPool:
    processes = [replace(p, engine_id=p.engine_id or owners.get(p.pid)) for p in pool.processes or ()]
    return replace(pool, processes=processes) if processes else pool


def _gpu_reading(pool: MemoryPool, engine_id: str, held_bytes: int, used_bytes: int) -> MemoryReading:
    free = max(0, pool.total_bytes - (pool.reserved_bytes or 0) - used_bytes)
    limit = Limit.UNIFIED if pool.is_unified else Limit.GPU
    key = f"{engine_id} {pool.gpu.uuid} {pool.slice_name}"
    is_whole = not (pool.slice_name or pool.is_unified)
    is_alone = is_whole and all(process.engine_id == engine_id for process in pool.processes or ())
    overhead = used_bytes - held_bytes if is_alone else None
    return MemoryReading(key, engine_id, held_bytes, free, limit, pool.total_bytes, pool.name, pool.gpu.uuid, overhead)
