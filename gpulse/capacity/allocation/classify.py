"""Classifies the use of every GPU in the fleet (serving, idle, free and so on), with the reason and its holders."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from endpoints.snapshot import FleetSnapshot
from fleet.models import Node
from gpulse.capacity.allocation.health import HardwareFaults
from gpulse.capacity.allocation.holders import HolderFinder
from gpulse.capacity.allocation.schedulers import PodAllocations
from gpulse.capacity.allocation.types import ClassifiedGpu, GpuUse, dominant_use
from gpulse.common.durations import describe_duration

IDLE_AFTER = timedelta(minutes=10)


def classify_gpus(
    snapshot: FleetSnapshot, idle_after: timedelta = IDLE_AFTER, nodes: Sequence[Node] | None = None
) -> list[ClassifiedGpu]:
    """Classify the GPUs of these nodes, or of every node that is not retired."""
    nodes = snapshot.nodes if nodes is None else nodes
    finder, pods, faults = HolderFinder(snapshot, nodes, idle_after), PodAllocations(snapshot), HardwareFaults()
    return [classified for node in nodes for classified in _classify_node(node, snapshot.now, finder, pods, faults)]


def _classify_node(
    node: Node, now: datetime, finder: HolderFinder, pods: PodAllocations, faults: HardwareFaults
) -> Iterator[ClassifiedGpu]:
    is_live, gpus = node.is_live(now) and not node.paused_until, node.known_gpus
    slots_by_gpu = pods.assign(node, finder.slots_on(node, pods.doubt_on(node))) if is_live else [[]] * len(gpus)
    for gpu, slots in zip(gpus, slots_by_gpu, strict=True):
        if fault := faults.of(node, gpu.uuid, is_live=is_live):
            yield ClassifiedGpu(node, gpu, GpuUse.UNHEALTHY, slots, fault)
        elif is_live:
            yield ClassifiedGpu(node, gpu, dominant_use(slots), slots)
        elif node.is_live(now):
            yield ClassifiedGpu(
                node, gpu, GpuUse.UNKNOWN, problem="Its node's agent is paused, so the GPU is not read."
            )
        else:
            elapsed = describe_duration(now - (node.last_seen or node.enrolled_at))
            yield ClassifiedGpu(node, gpu, GpuUse.UNKNOWN, problem=f"Its node has not reported for {elapsed}.")
