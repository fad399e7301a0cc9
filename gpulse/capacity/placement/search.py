"""Tries a placement request on every GPU of the fleet, and groups the GPUs that fit into replicas."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import takewhile
from typing import NamedTuple

from endpoints.memory.breakdowns import FleetMemory
from endpoints.snapshot import EndpointView, FleetSnapshot
from gpulse.capacity.allocation.classify import IDLE_AFTER, classify_gpus
from gpulse.capacity.allocation.types import ClassifiedGpu, GpuUse
from gpulse.capacity.placement.candidates import PlacementCandidate
from gpulse.capacity.placement.neighbours import NeighbourCheck
from gpulse.capacity.placement.request import GpuConditions, GpuFit, GpuKind, PlacementRequest
from gpulse.capacity.placement.request_builders import request_for_endpoint
from gpulse.capacity.placement.schemas import NodePlacement, Placement, ReplicaPlacement
from gpulse.common.durations import describe_duration
from gpulse.diagnosis.memory.fit import FitVerdict


class _Option(NamedTuple):
    candidate: PlacementCandidate
    fit: GpuFit


@dataclass
class _NodeCandidates:
    gpus: int = 0
    candidates: list[PlacementCandidate] = field(default_factory=list)
    ruled_out: Counter[str] = field(default_factory=Counter)  # GPUs that no request can use, counted by reason

    def add(self, classified: ClassifiedGpu) -> None:
        self.gpus += 1
        if classified.use is GpuUse.UNHEALTHY or not classified.slots:
            prefix = "Unhealthy. " if classified.use is GpuUse.UNHEALTHY else ""
            self.ruled_out[prefix + classified.reason] += 1
            return
        for slot in classified.slots:
            if candidate := PlacementCandidate.of(slot):
                self.candidates.append(candidate)
            else:
                self.ruled_out["Its memory cannot be read."] += 1


class PlacementSearch:
    """Searches one snapshot of the fleet. Building it is the costly part, so reuse it for several requests."""

    def __init__(self, snapshot: FleetSnapshot, idle_after: timedelta = IDLE_AFTER) -> None:
        self._idle_after = idle_after
        self._memory = FleetMemory(snapshot)
        self._neighbours = NeighbourCheck(self._memory)
        self._nodes: dict[str, _NodeCandidates] = defaultdict(_NodeCandidates)
        for classified in classify_gpus(snapshot, idle_after):
            self._nodes[classified.gpu.node.name].add(classified)
        # Candidates that no scheduler has allocated. `_empty` has the empty ones by node. `_held` has those in use by
        # kind of GPU, the emptiest first.
        self._empty: dict[str, list[PlacementCandidate]] = defaultdict(list)
        self._held: dict[GpuConditions, list[tuple[str, PlacementCandidate]]] = defaultdict(list)
        for name, node in self._nodes.items():
            for candidate in (candidate for candidate in node.candidates if not candidate.slot.allocated_to):
                if candidate.slot.holders:
                    self._held[candidate.current.emptied].append((name, candidate))
                else:
                    self._empty[name].append(candidate)
        for alike in self._held.values():
            alike.sort(key=lambda pair: pair[1].current.taken_bytes)

    def more_replicas(self, endpoint: EndpointView) -> Placement:
        """Return how many more replicas of the endpoint fit, and where."""
        request = self.request_like(endpoint)
        return self.place(request) if isinstance(request, PlacementRequest) else request

    def request_like(self, endpoint: EndpointView) -> PlacementRequest | Placement:
        """Return a request for another replica of the endpoint, or else a Placement that says why there is none."""
        name = endpoint.row.name
        if endpoint.row.spec.runpod:
            return Placement.unknown(name, f"{name} runs on RunPod's GPUs, not on this fleet's.")
        if (request := request_for_endpoint(endpoint, self._memory)) is None:
            why = f"The GPUs of {name} are unknown, so a replica's needs are too. Run an agent on its node."
            return Placement.unknown(name, why)
        return request

    def empty_placements(self, request: PlacementRequest) -> Iterator[ReplicaPlacement]:
        """Lazily yield the placements that `place` lists first: those that are sure to start, on empty GPUs."""
        for name, candidates in self._empty.items():
            if len(candidates) >= request.gpu_count:
                groups = _grouped(
                    [_Option(candidate, self._fit(request, candidate)) for candidate in candidates], request.gpu_count
                )
                yield from (_replica_placement(name, group) for group in groups if _all_start(group))

    def places(
        self, request: PlacementRequest, without_nodes: Collection[str] = (), without_gpus: Collection[str] = ()
    ) -> list[ReplicaPlacement]:
        """Return the placements that `place` would, leaving out the given nodes and GPU UUIDs.

        This is faster than `place`, because it skips nodes with too few usable GPUs.
        """
        counts = Counter({name: len(candidates) for name, candidates in self._empty.items()})
        for alike in self._held.values():
            counts.update(name for name, _ in takewhile(lambda pair: request.starts_beside(pair[1].current), alike))
        return _best_first(
            placement
            for name in sorted(name for name, count in counts.items() if count >= request.gpu_count)
            if name not in without_nodes
            for placement in self._on_node(request, name, self._nodes[name], without_gpus)[1]
        )

    def place(self, request: PlacementRequest) -> Placement:
        """Return every placement for the request, with a summary for each node."""
        results = [self._on_node(request, name, node) for name, node in self._nodes.items()]
        nodes = sorted(
            (summary for summary, _ in results),
            key=lambda summary: (-summary.starts, -summary.uncertain, -summary.if_released),
        )
        return Placement(
            subject=request.subject,
            gpus_per_replica=request.gpu_count,
            starts=sum(summary.starts for summary in nodes),
            uncertain=sum(summary.uncertain for summary in nodes),
            if_released=sum(summary.if_released for summary in nodes),
            places=_best_first(placement for _, on_node in results for placement in on_node),
            nodes=nodes,
            assumptions=[
                *request.notes,
                "A replica stays on one node and one kind of GPU. A GPU or MIG slice takes at most one new replica.",
                "A GPU in use is offered only if no scheduler has allocated it, and its engines could still restart.",
                f"A holder is idle after {describe_duration(self._idle_after)} with no tokens, or no other work.",
                "Only GPU memory is counted: not RAM, disk, CPUs or the links between GPUs.",
            ],
        )

    def _on_node(
        self, request: PlacementRequest, name: str, node: _NodeCandidates, taken: Collection[str] = ()
    ) -> tuple[NodePlacement, list[ReplicaPlacement]]:
        options = [
            _Option(candidate, self._fit(request, candidate))
            for candidate in node.candidates
            if candidate.uuid not in taken
        ]
        groups = _grouped(options, request.gpu_count)
        placed = {candidate.uuid for group in groups for candidate, _ in group}
        too_few = f"It fits, but a replica needs {request.gpu_count} identical GPUs on one node."
        why_not = node.ruled_out + Counter(
            fit.reason if fit.verdict is FitVerdict.WILL_NOT_START else too_few
            for candidate, fit in options
            if candidate.uuid not in placed
        )
        starts = sum(map(_all_start, groups))
        freed = list(
            filter(_all_start, _grouped([_released(request, option) for option in options], request.gpu_count))
        )
        idle = [
            holder.name
            for group in freed
            for candidate, _ in group
            if candidate.released
            for holder in candidate.slot.holders
        ]
        summary = NodePlacement(
            node=name,
            gpus=node.gpus,
            starts=starts,
            uncertain=len(groups) - starts,
            if_released=max(0, len(freed) - starts),
            idle_holders=list(dict.fromkeys(idle)) if len(freed) > starts else [],
            why_not=[f"{count} GPU{'s' * (count > 1)}: {why}" for why, count in why_not.most_common()],
        )
        return summary, [_replica_placement(name, group) for group in groups]

    def _fit(self, request: PlacementRequest, candidate: PlacementCandidate) -> GpuFit:
        slot = candidate.slot
        if slot.allocated_to:
            return GpuFit(FitVerdict.WILL_NOT_START, f"Allocated to {slot.allocated_to}.")
        if not slot.holders:
            fit = request.fit(candidate.current)
            return fit.as_uncertain(f"It would start, but {slot.doubt}.") if slot.doubt else fit
        # A holder that uses no memory is between two launches, and will take an unknown amount when it starts.
        is_expected = any(holder.memory_bytes == 0 for holder in slot.holders)
        if (
            is_expected
            or slot.doubt
            or not request.starts_beside(candidate.current)
            or (fit := request.fit(candidate.current)).takes_bytes is None
        ):
            return GpuFit(FitVerdict.WILL_NOT_START, f"Held by {candidate.held_by}.")
        return self._neighbours.beside(slot, candidate.pool, candidate.current, fit)


def _best_first(places: Iterable[ReplicaPlacement]) -> list[ReplicaPlacement]:
    return sorted(
        places, key=lambda placement: (placement.verdict is not FitVerdict.STARTS, bool(placement.shares_with))
    )


def _released(request: PlacementRequest, option: _Option) -> _Option:
    """Return the option as it would be if the GPU's idle holders were stopped.

    The replicas of the endpoint that is being placed are never assumed to stop.
    """
    candidate = option.candidate
    if candidate.released is None or any(holder.endpoint == request.subject for holder in candidate.slot.holders):
        return option
    return _Option(candidate, request.fit(candidate.released))


def _all_start(group: Sequence[_Option]) -> bool:
    return all(option.fit.verdict is FitVerdict.STARTS for option in group)


def _grouped(options: Sequence[_Option], size: int) -> list[list[_Option]]:
    """Group usable GPUs into replicas of `size` GPUs, all of one kind.

    GPUs on which the launch is sure to start go first, and empty ones before shared ones, so that few groups are
    uncertain.
    """
    alike: dict[GpuKind, list[_Option]] = defaultdict(list)
    for option in sorted(
        options, key=lambda option: (option.fit.verdict is not FitVerdict.STARTS, bool(option.candidate.held_by))
    ):
        if option.fit.verdict is not FitVerdict.WILL_NOT_START:
            alike[option.candidate.current.kind].append(option)
    return [row[at : at + size] for row in alike.values() for at in range(0, len(row) - size + 1, size)]


def _replica_placement(node: str, group: Sequence[_Option]) -> ReplicaPlacement:
    worst = min(
        (option.fit for option in group), key=lambda fit: (fit.verdict is FitVerdict.STARTS, fit.kv_tokens or 0)
    )
    return ReplicaPlacement(
        node=node,
        gpu_type=group[0].candidate.current.kind.name,
        gpus=[candidate.uuid for candidate, _ in group],
        labels=[candidate.label for candidate, _ in group],
        verdict=worst.verdict,
        reason=worst.reason,
        kv_tokens=worst.kv_tokens,
        shares_with=list(dict.fromkeys(holder.name for candidate, _ in group for holder in candidate.slot.holders)),
    )
