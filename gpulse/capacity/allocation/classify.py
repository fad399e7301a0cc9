"""Gives every GPU of the fleet one class, with its reason and its holders."""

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
from gpulse.core.runtime.outbound_priority import yielding_to_outbound

IDLE_AFTER = timedelta(minutes=10)
_MAX_NAMED_HOLDERS = 4


def classify_gpus(picture: FleetSnapshot, idle_after: timedelta = IDLE_AFTER) -> list[ClassifiedGpu]:
    """One for each GPU of a node that is not retired, in a fixed number of queries."""
    tenants, pods, faults = HolderFinder(picture, idle_after), PodAllocations(picture), HardwareFaults()
    return [
        card
        for node in yielding_to_outbound(picture.nodes)
        for card in _classify_node(node, picture.now, tenants, pods, faults)
    ]


def _classify_node(
    node: Node, now: datetime, tenants: HolderFinder, pods: PodAllocations, faults: HardwareFaults
) -> Iterator[ClassifiedGpu]:
    is_live, doubt = node.is_live(now) and not node.paused_until, pods.doubt_on(node)
    by_gpu = {gpu: _slots_of(gpu, tenants, doubt) if is_live else [] for gpu in node.known_gpus}
    seated = iter(pods.seated(node, [seat for seats in by_gpu.values() for seat in seats]))
    for gpu, before in by_gpu.items():
        seats = list(islice(seated, len(before)))
        if fault := faults.of(gpu, is_live=is_live):
            yield ClassifiedGpu(gpu, GpuUse.UNHEALTHY, fault, seats)
        elif is_live:
            yield ClassifiedGpu(gpu, dominant_use(seat.use for seat in seats), _reason(node, seats), seats)
        elif node.is_live(now):
            yield ClassifiedGpu(gpu, GpuUse.UNKNOWN, "Its node's agent is paused, and does not read it.")
        else:
            silence = describe_duration(now - (node.last_seen or node.enrolled_at))
            yield ClassifiedGpu(gpu, GpuUse.UNKNOWN, f"Its node has not reported for {silence}.")


def _slots_of(gpu: Gpu, tenants: HolderFinder, doubt: str | None) -> list[GpuSlot]:
    if (reading := gpu.reading) is None:
        return []
    if pools := pools_of(gpu):
        return [tenants.seat(gpu, reading, pool, doubt) for pool in pools]
    return [tenants.seat(gpu, reading, None, doubt)]


def _reason(node: Node, seats: Sequence[GpuSlot]) -> str:
    holders = [holder for seat in seats for holder in seat.holders]
    sentences = list(dict.fromkeys(f"{holder.name} {holder.reason}." for holder in holders))
    if len(sentences) > _MAX_NAMED_HOLDERS:
        sentences[_MAX_NAMED_HOLDERS:] = [f"There are {len(sentences) - _MAX_NAMED_HOLDERS} more."]
    first = seats[0]
    if first.pool and first.pool.slice_name:
        free = sum(seat.use is GpuUse.FREE for seat in seats)
        sentences.insert(0, f"{free} of its {len(seats)} MIG slices {'is' if free == 1 else 'are'} free.")
    elif first.allocated_to and all(holder.name != first.allocated_to for holder in holders):
        sentences.append(f"It is allocated to {first.allocated_to}.")
    if not holders:
        sentences.append(_why_empty(node, first))
    return " ".join(sentences)


def _why_empty(node: Node, seat: GpuSlot) -> str:
    if seat.doubt:
        return f"Nothing is seen on it, but {seat.doubt}."
    if seat.desktop_bytes:
        return f"Only a desktop or NVIDIA's own services are on it, with {describe_size(seat.desktop_bytes)}."
    if node.report and node.report.schedulers:
        return f"It is empty, and {node.report.schedulers[0].name.capitalize()} has not allocated it."
    if node.transport == Transport.DCGM:
        return "It is empty, and the exporter names no pod or job on this node."
    return "It is empty."
