"""Prepares each GPU or MIG slice for placement once, so that any number of requests can be tried on it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fleet.hardware import hardware_of
from fleet.memory_pools import MemoryPool
from fleet.models import Node
from gpulse.capacity.allocation.types import ClassifiedGpu, GpuSlot, GpuUse
from gpulse.capacity.placement.request import GpuConditions, GpuKind, GpuProfile

Indices = NDArray[np.intp]
# A candidate's rank says how good a place it is for one request. A held GPU ranks one below an empty one.
STARTS = 0
UNCERTAIN = 2
UNUSABLE = 4
Ranks = NDArray[np.int8]


@dataclass(slots=True)
class PlacementCandidate:
    node: str
    slot: GpuSlot
    pool: MemoryPool
    current: GpuConditions
    released: GpuConditions | None  # the conditions if the slot's holders left; None unless all of them are idle

    @property
    def uuid(self) -> str:
        return min(self.pool.slice_uuids, default=self.pool.gpu.uuid)

    @property
    def label(self) -> str:
        return f"{self.pool.gpu.label} {self.pool.slice_name}".strip()

    @property
    def held_by(self) -> str:
        return ", ".join({holder.endpoint or holder.name: None for holder in self.slot.holders})

    @property
    def is_sharable(self) -> bool:
        """Return whether the slot is held, but a launch that fits in its free memory may be offered it.

        A holder that uses no memory is between two launches, and will take an unknown amount when it starts.
        """
        slot = self.slot
        if slot.allocated_to or slot.doubt or not slot.holders:
            return False
        return 0 not in [holder.memory_bytes for holder in slot.holders]


class FleetCandidates:
    """The fleet's candidates, in the order of their nodes. Elsewhere, a candidate is named by its index in `all`."""

    def __init__(self, gpus: Sequence[ClassifiedGpu]) -> None:
        self.all: list[PlacementCandidate] = []
        self.gpus_by_node = Counter(gpu.node.name for gpu in gpus)
        # For each node, the GPUs that no request can use, counted by reason.
        self.ruled_out: dict[str, Counter[str]] = defaultdict(Counter)
        self._profiles: dict[tuple[object, ...], GpuProfile] = {}
        for gpu in gpus:
            self._add(gpu)
        nodes = {name: number for number, name in enumerate(self.gpus_by_node)}
        sets: dict[tuple[str, GpuKind], int] = {}  # the GPUs of one kind on one node, which can form a replica
        self.node_numbers = np.array([nodes[candidate.node] for candidate in self.all], np.intp)
        self.set_numbers = np.array(
            [sets.setdefault((candidate.node, candidate.current.profile.kind), len(sets)) for candidate in self.all],
            np.intp,
        )
        self.is_held = np.array([bool(candidate.slot.holders) for candidate in self.all], np.bool_)

    def _add(self, gpu: ClassifiedGpu) -> None:
        node = gpu.node
        if gpu.use is GpuUse.UNHEALTHY or not gpu.slots:
            self.ruled_out[node.name]["Unhealthy. " * (gpu.use is GpuUse.UNHEALTHY) + gpu.reason] += 1
            return
        for slot in gpu.slots:
            if (pool := slot.pool) is None or (used := pool.used_bytes) is None:
                self.ruled_out[node.name]["Its memory cannot be read."] += 1
                continue
            reserved = pool.reserved_bytes
            if reserved is None and not slot.holders:  # An older driver counts its own reserved memory as used.
                reserved, used = max(0, used - slot.desktop_bytes), slot.desktop_bytes
            profile, released = self.profile(node, pool, reserved or 0), None
            if slot.use is GpuUse.IDLE:
                held = sum(holder.memory_bytes or 0 for holder in slot.holders)
                released = GpuConditions.of(profile, max(0, used - held) if pool.is_unified else slot.desktop_bytes)
            self.all.append(PlacementCandidate(node.name, slot, pool, GpuConditions.of(profile, used), released))

    def profile(self, node: Node, pool: MemoryPool, reserved_bytes: int) -> GpuProfile:
        """Return the pool's profile, which is the same object for all identical pools."""
        gpu, driver = pool.gpu, node.report and node.report.driver
        key = (
            gpu.name,
            node.readings[gpu.uuid].compute_capability,
            driver and (driver.version, driver.cuda_version),
            bool(pool.slice_name),
            pool.total_bytes,
            reserved_bytes,
            pool.is_unified,
        )
        if (profile := self._profiles.get(key)) is None:
            reserved_bytes = min(reserved_bytes, pool.total_bytes - 1)
            profile = GpuProfile(GpuKind.of(pool), hardware_of(gpu), reserved_bytes, pool.is_unified)
            self._profiles[key] = profile
        return profile

    def grouped(self, ranks: Ranks, size: int) -> Indices:
        """Group the usable candidates into replicas of `size` GPUs, all of one kind and on one node.

        The result has a row for each replica, in the order of the nodes. Within a node, the best-ranked candidates are
        grouped first, so that few groups are uncertain or shared.
        """
        usable = np.flatnonzero(ranks < UNUSABLE)
        usable = usable[np.lexsort((ranks[usable], self.set_numbers[usable]))]
        firsts = np.flatnonzero(np.diff(self.set_numbers[usable], prepend=-1))
        counts = np.diff(firsts, append=len(usable))
        is_grouped = np.arange(len(usable)) < np.repeat(firsts + counts // size * size, counts)
        best = np.repeat(usable[firsts], counts // size)  # for each group, the best candidate of its set
        return usable[is_grouped].reshape(-1, size)[np.lexsort((best, ranks[best], self.node_numbers[best]))]
