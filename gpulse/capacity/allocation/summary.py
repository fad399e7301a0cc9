"""Response schemas for GPU allocation, and the counts by GPU type, node, endpoint or label."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

from pydantic import BaseModel, Field

from endpoints.snapshot import FleetSnapshot
from fleet.memory_pools import pools_of
from gpulse.capacity.allocation.classify import classify_gpus
from gpulse.capacity.allocation.types import ClassifiedGpu, GpuUse
from gpulse.common.durations import describe_duration

TYPE = "type"
NODE = "node"
ENDPOINT = "endpoint"
UNLABELLED = "(none)"


class HolderOut(BaseModel):
    name: str
    use: GpuUse
    reason: str
    memory_bytes: int | None
    endpoint: str | None
    user: str | None


class GpuAllocationOut(BaseModel):
    uuid: str
    node: str
    label: str
    type: str
    use: GpuUse
    reason: str
    memory_total_bytes: int | None
    memory_used_bytes: int | None
    free_slices: int | None = Field(description="Null unless MIG is on.")
    allocated_to: list[str]
    holders: list[HolderOut]
    labels: dict[str, str] = Field(description="The labels of its node and of the endpoints on it.")

    def value_of(self, by: str) -> str:
        """Return the name of the GPU's group when grouping by `by`."""
        endpoints = " + ".join(sorted({holder.endpoint for holder in self.holders if holder.endpoint}))
        return {TYPE: self.type, NODE: self.node, ENDPOINT: endpoints}.get(by, self.labels.get(by)) or UNLABELLED


class AllocationGroup(BaseModel):
    """The totals of one group. Each GPU is in exactly one group and has exactly one use, so the counts add up."""

    name: str
    gpus: int
    memory_bytes: int = Field(description="The total memory of the GPUs whose size is known.")
    gpus_of_unknown_size: int
    gpus_by_use: dict[GpuUse, int]
    memory_bytes_by_use: dict[GpuUse, int]


class AllocationSummary(BaseModel):
    by: str
    total: AllocationGroup
    groups: list[AllocationGroup]
    label_names: list[str]
    assumptions: list[str]


def list_gpus(snapshot: FleetSnapshot, idle_after: timedelta) -> list[GpuAllocationOut]:
    labels = {view.row.name: view.row.spec.labels for view in snapshot.endpoints}
    return [_describe(classified, labels) for classified in classify_gpus(snapshot, idle_after)]


def _describe(classified: ClassifiedGpu, endpoint_labels: dict[str, dict[str, str]]) -> GpuAllocationOut:
    values = defaultdict(set)
    for holder in classified.holders:
        for name, value in endpoint_labels.get(holder.endpoint or "", {}).items():
            values[name].add(value)
    pools, reading = pools_of(classified.gpu), classified.gpu.reading
    used = [pool.used_bytes for pool in pools if classified.slots]
    return GpuAllocationOut(
        uuid=classified.gpu.uuid,
        node=classified.gpu.node.name,
        label=classified.gpu.label,
        type=classified.type,
        use=classified.use,
        reason=classified.reason,
        memory_total_bytes=(reading and reading.memory_total_bytes) or sum(pool.total_bytes for pool in pools) or None,
        memory_used_bytes=sum(size or 0 for size in used) if used and None not in used else None,
        free_slices=sum(slot.use is GpuUse.FREE for slot in classified.slots) if used and pools[0].slice_name else None,
        allocated_to=list(dict.fromkeys(slot.allocated_to for slot in classified.slots if slot.allocated_to)),
        holders=[HolderOut.model_validate(holder, from_attributes=True) for holder in classified.holders],
        labels=classified.gpu.node.labels | {name: " + ".join(sorted(texts)) for name, texts in values.items()},
    )


def summarise(gpus: Sequence[GpuAllocationOut], by: str, idle_after: timedelta) -> AllocationSummary:
    groups = defaultdict(list)
    for gpu in gpus:
        groups[gpu.value_of(by)].append(gpu)
    idle_time = describe_duration(idle_after)
    return AllocationSummary(
        by=by,
        total=_group("total", gpus),
        groups=sorted((_group(*pair) for pair in groups.items()), key=lambda group: (-group.gpus, group.name)),
        label_names=sorted({name for gpu in gpus for name in gpu.labels} - {TYPE, NODE, ENDPOINT}),
        assumptions=[
            f"An engine is idle once it has served no tokens for {idle_time}, however much memory it holds."
            " gpulse's own probes are not traffic. An engine that is stuck, down or asleep is idle at once.",
            f"Any other program is active if its GPU showed utilization in the last {idle_time}.",
            "A GPU that Kubernetes or Slurm has allocated is held, even when empty. Where a scheduler runs and cannot"
            " be read, an empty GPU is unknown, not free.",
            "A shared or MIG GPU counts once, in the class of its busiest holder. Memory is total GPU memory.",
            "A GPU is unhealthy by its readings or an open hardware incident. It is unknown if its node is not"
            " reporting.",
        ],
    )


def _group(name: str, gpus: Sequence[GpuAllocationOut]) -> AllocationGroup:
    sizes = {use: [gpu.memory_total_bytes or 0 for gpu in gpus if gpu.use is use] for use in GpuUse}
    return AllocationGroup(
        name=name,
        gpus=len(gpus),
        memory_bytes=sum(map(sum, sizes.values())),
        gpus_of_unknown_size=sum(gpu.memory_total_bytes is None for gpu in gpus),
        gpus_by_use={use: len(class_sizes) for use, class_sizes in sizes.items()},
        memory_bytes_by_use={use: sum(class_sizes) for use, class_sizes in sizes.items()},
    )
