"""Classifies the use of every GPU in the fleet (serving, idle, free and so on), with the reason and its holders."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import islice

from endpoints.snapshot import FleetSnapshot
from fleet.memory_pools import pools_of
from fleet.models import Gpu, Node, Transport
from gpulse.capacity.allocation.health import HardwareFaults
from gpulse.capacity.allocation.holders import HolderFinder
from gpulse.capacity.allocation.schedulers import PodAllocations
from gpulse.capacity.allocation.types import ClassifiedGpu, GpuSlot, GpuUse, dominant_use
from gpulse.common.durations import describe_duration
from gpulse.common.sizes import describe_size

IDLE_AFTER = timedelta(minutes=10)
_MAX_NAMED_HOLDERS = 4


def classify_gpus(snapshot: FleetSnapshot, idle_after: timedelta = IDLE_AFTER) -> list[ClassifiedGpu]:
    """Classify every GPU of every node that is not retired, in a fixed number of queries."""
    finder, pods, faults = HolderFinder(snapshot, idle_after), PodAllocations(snapshot), HardwareFaults()
    return [
        classified for node in snapshot.nodes for classified in _classify_node(node, snapshot.now, finder, pods, faults)
    ]


def _classify_node(
    node: Node, now: datetime, finder: HolderFinder, pods: PodAllocations, faults: HardwareFaults
) -> Iterator[ClassifiedGpu]:
    is_live, doubt = node.is_live(now) and not node.paused_until, pods.doubt_on(node)
    by_gpu = {gpu: _slots_of(gpu, finder, doubt) if is_live else [] for gpu in node.known_gpus}
    assigned = iter(pods.assign(node, [slot for slots in by_gpu.values() for slot in slots]))
    for gpu, before in by_gpu.items():
        slots = list(islice(assigned, len(before)))
        if fault := faults.of(gpu, is_live=is_live):
            yield ClassifiedGpu(gpu, GpuUse.UNHEALTHY, fault, slots)
        elif is_live:
            yield ClassifiedGpu(gpu, dominant_use(slot.use for slot in slots), _reason(node, slots), slots)
        elif node.is_live(now):
            yield ClassifiedGpu(gpu, GpuUse.UNKNOWN, "Its node's agent is paused, so the GPU is not read.")
        else:
            elapsed = describe_duration(now - (node.last_seen or node.enrolled_at))
            yield ClassifiedGpu(gpu, GpuUse.UNKNOWN, f"Its node has not reported for {elapsed}.")


def _slots_of(gpu: Gpu, finder: HolderFinder, doubt: str | None) -> list[GpuSlot]:
    if (reading := gpu.reading) is None:
        return []
    if pools := pools_of(gpu):
        return [finder.slot_of(gpu, reading, pool, doubt) for pool in pools]
    return [finder.slot_of(gpu, reading, None, doubt)]


def _reason(node: Node, slots: Sequence[GpuSlot]) -> str:
    holders = [holder for slot in slots for holder in slot.holders]
    sentences = list(dict.fromkeys(f"{holder.name} {holder.reason}." for holder in holders))
    if len(sentences) > _MAX_NAMED_HOLDERS:
        sentences[_MAX_NAMED_HOLDERS:] = [f"There are {len(sentences) - _MAX_NAMED_HOLDERS} more."]
    first = slots[0]
    if first.pool and first.pool.slice_name:
        free = sum(slot.use is GpuUse.FREE for slot in slots)
        sentences.insert(0, f"{free} of its {len(slots)} MIG slices {'is' if free == 1 else 'are'} free.")
    elif first.allocated_to and all(holder.name != first.allocated_to for holder in holders):
        sentences.append(f"It is allocated to {first.allocated_to}.")
    if not holders:
        sentences.append(_why_empty(node, first))
    return " ".join(sentences)


def _why_empty(node: Node, slot: GpuSlot) -> str:
    if slot.doubt:
        return f"Nothing is seen on it, but {slot.doubt}."
    if slot.desktop_bytes:
        return f"Only a desktop or NVIDIA's own services are on it, with {describe_size(slot.desktop_bytes)}."
    if node.report and node.report.schedulers:
        return f"It is empty, and {node.report.schedulers[0].name.capitalize()} has not allocated it."
    if node.transport == Transport.DCGM:
        return "It is empty, and the exporter names no pod or job on this node."
    return "It is empty."
