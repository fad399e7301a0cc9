"""What Kubernetes and Slurm have handed out: by a node's own word, and by the pods of watched endpoints."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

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
    """A job's process on a card is an allocation too, where Slurm itself could not be asked."""
    slices = pool.slice_uuids if pool else ()
    listed = [one for one in reading.allocations or [] if not (slices and one.mig_uuid) or one.mig_uuid in slices]
    processes = (pool.processes if pool else reading.processes) or []
    jobs = {process.slurm_job: process.user for process in processes if process.slurm_job}
    return listed or [schema.Allocation(scheduler="slurm", holder=job, user=user) for job, user in jobs.items()]


class PodAllocations:
    """A pod says how many cards it has, and not which."""

    def __init__(self, picture: FleetSnapshot) -> None:
        by_name = NodesByName.of(picture.nodes)
        self._pods: dict[int, list[tuple[ReplicaView, str, int]]] = defaultdict(list)
        for replica in picture.replicas:
            members = replica.instance.members if replica.instance and replica.endpoint.row.spec.kubernetes else []
            for member in members:
                if node := by_name.of_member(member):
                    self._pods[node.pk].append((replica, member.name, member.gpu_count or 0))

    def doubt_on(self, node: Node) -> str | None:
        schedulers = (node.report.schedulers if node.report else None) or []
        if doubts := [one.doubt for one in schedulers if one.doubt]:
            return "; ".join(doubts)
        is_read = any(one.name == KUBERNETES for one in schedulers)
        return _UNSEEN_PODS if self._pods[node.pk] and not is_read else None

    def seated(self, node: Node, seats: Sequence[GpuSlot]) -> list[GpuSlot]:
        """With each pod on the cards that it is seen on, and on as many empty ones as it still lacks."""
        seats = list(seats)
        for replica, pod, count in self._pods[node.pk]:
            name, endpoint = f"Kubernetes pod {pod}", replica.endpoint.row.name
            own = [n for n, seat in enumerate(seats) if _is_on(replica, pod, seat)]
            for n in own:
                holders = [
                    one if one.endpoint or not _names_pod(pod, one.name) else replace(one, endpoint=endpoint)
                    for one in seats[n].holders
                ]
                seats[n] = replace(seats[n], holders=holders, allocated_to=seats[n].allocated_to or name)
            # Cards in use by something nameless may be the very ones that it has.
            nameless = sum(
                any(_is_unidentified(one) for one in seat.holders) for seat in seats if not seat.allocated_to
            )
            empty = [n for n, seat in enumerate(seats) if seat.doubt and not seat.holders]
            for n in empty[: max(0, count - len(own) - nameless)]:
                reason = "has this or another of the node's empty cards, and has put nothing on it"
                seats[n] = replace(
                    seats[n], holders=[GpuHolder(name, GpuUse.IDLE, reason, 0, endpoint)], allocated_to=name
                )
        return seats


def _is_unidentified(holder: GpuHolder) -> bool:
    return holder.endpoint is None and holder.use is GpuUse.UNKNOWN


def _names_pod(pod: str, allocated_to: str | None) -> bool:
    return (allocated_to or "").endswith(f"/{pod}")


def _is_on(replica: ReplicaView, pod: str, seat: GpuSlot) -> bool:
    return _names_pod(pod, seat.allocated_to) or any(holder.name == replica.name for holder in seat.holders)
