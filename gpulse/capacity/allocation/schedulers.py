"""Finds the GPUs that Kubernetes and Slurm have allocated, from nodes' reports and from monitored endpoints' pods."""

from collections import defaultdict
from dataclasses import replace
from itertools import islice

from endpoints.linking.node_names import NodesByName
from endpoints.snapshot import FleetSnapshot, ReplicaView
from fleet.memory_pools import MemoryPool
from fleet.models import Node
from gpulse.capacity.allocation.types import GpuHolder, GpuSlot, GpuUse
from gpulse.protocol import report as schema

KUBERNETES = "kubernetes"
_UNSEEN_PODS = "Kubernetes runs pods on this node, and gpulse sees only those of its endpoints"


def describe_allocation(allocation: schema.Allocation) -> str:
    kind = {KUBERNETES: "Kubernetes pod", "slurm": "Slurm job"}.get(allocation.scheduler, allocation.scheduler)
    return f"{kind} {allocation.holder}" if allocation.holder else f"a {kind}"


def allocations_on(reading: schema.Gpu, pool: MemoryPool | None) -> list[schema.Allocation]:
    """Return the allocations of a GPU or slice. If the node reports none, a Slurm job's process counts as one."""
    listed = reading.allocations or []
    if listed and pool and (slices := pool.slice_uuids):
        listed = [allocation for allocation in listed if not allocation.mig_uuid or allocation.mig_uuid in slices]
    if listed or not (processes := pool.processes if pool else reading.processes):
        return listed
    jobs = {process.slurm_job: process.user for process in processes if process.slurm_job}
    return [schema.Allocation(scheduler="slurm", holder=job, user=user) for job, user in jobs.items()]


def is_fully_allocated(node: Node) -> bool:
    """Return whether the node reports that a scheduler has allocated each of its GPUs whole."""
    return all(reading.allocations and not reading.mig_enabled for reading in node.readings.values())


class PodAllocations:
    """Assigns GPUs to monitored endpoints' pods. A pod's spec gives the number of its GPUs, but not which they are."""

    def __init__(self, snapshot: FleetSnapshot) -> None:
        by_name = NodesByName.of(snapshot.nodes)
        self._pods: dict[int, list[tuple[ReplicaView, str, int]]] = defaultdict(list)
        for replica in snapshot.replicas:
            members = replica.instance.members if replica.instance and replica.endpoint.row.spec.kubernetes else []
            for member in members:
                if node := by_name.of_member(member):
                    self._pods[node.pk].append((replica, member.name, member.gpu_count or 0))

    def doubt_on(self, node: Node) -> str | None:
        """Return why the node's empty GPUs may be allocated without gpulse knowing, or None."""
        schedulers = (node.report.schedulers if node.report else None) or []
        if doubts := [scheduler.doubt for scheduler in schedulers if scheduler.doubt]:
            return "; ".join(doubts)
        is_read = any(scheduler.name == KUBERNETES for scheduler in schedulers)
        return _UNSEEN_PODS if self._pods[node.pk] and not is_read else None

    def assign(self, node: Node, slots_by_gpu: list[list[GpuSlot]]) -> list[list[GpuSlot]]:
        """Return the slots of each of the node's GPUs, with each pod's GPUs marked as allocated.

        A pod gets the GPUs that it is seen on, and then empty GPUs until it has as many as its spec requests.
        """
        if not self._pods[node.pk]:
            return slots_by_gpu
        slots = [slot for of_gpu in slots_by_gpu for slot in of_gpu]
        for replica, pod, count in self._pods[node.pk]:
            name, endpoint = f"Kubernetes pod {pod}", replica.endpoint.row.name
            own = [index for index, slot in enumerate(slots) if _is_on(replica, pod, slot)]
            for index in own:
                holders = [
                    holder
                    if holder.endpoint or not _names_pod(pod, holder.name)
                    else replace(holder, endpoint=endpoint)
                    for holder in slots[index].holders
                ]
                slots[index] = replace(slots[index], holders=holders, allocated_to=slots[index].allocated_to or name)
            # A GPU that an unidentified process holds may be the pod's own, so the pod gets one empty GPU fewer for
            # each.
            unidentified = sum(
                any(_is_unidentified(holder) for holder in slot.holders) for slot in slots if not slot.allocated_to
            )
            empty = [index for index, slot in enumerate(slots) if slot.doubt and not slot.holders]
            for index in empty[: max(0, count - len(own) - unidentified)]:
                reason = "is allocated this or another of the node's empty GPUs, and is not using it"
                slots[index] = replace(
                    slots[index], holders=[GpuHolder(name, GpuUse.IDLE, reason, 0, endpoint)], allocated_to=name
                )
        assigned = iter(slots)
        return [list(islice(assigned, len(of_gpu))) for of_gpu in slots_by_gpu]


def _is_unidentified(holder: GpuHolder) -> bool:
    return holder.endpoint is None and holder.use is GpuUse.UNKNOWN


def _names_pod(pod: str, allocated_to: str | None) -> bool:
    return (allocated_to or "").endswith(f"/{pod}")


def _is_on(replica: ReplicaView, pod: str, slot: GpuSlot) -> bool:
    return _names_pod(pod, slot.allocated_to) or any(holder.name == replica.name for holder in slot.holders)
