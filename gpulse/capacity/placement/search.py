"""Tries a wish on every card of the fleet, and groups those that take it into replicas."""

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
    spot: PlacementCandidate
    fit: GpuFit


@dataclass
class _NodeCandidates:
    gpus: int = 0
    spots: list[PlacementCandidate] = field(default_factory=list)
    ruled_out: Counter[str] = field(default_factory=Counter)  # whatever is to be placed

    def add(self, card: ClassifiedGpu) -> None:
        self.gpus += 1
        if card.use is GpuUse.UNHEALTHY or not card.seats:
            self.ruled_out[f"Unhealthy. {card.reason}" if card.use is GpuUse.UNHEALTHY else card.reason] += 1
            return
        for seat in card.seats:
            if spot := PlacementCandidate.of(seat):
                self.spots.append(spot)
            else:
                self.ruled_out["Its memory cannot be read."] += 1


class PlacementSearch:
    """The fleet as it stands. Make one to ask it several questions."""

    def __init__(self, picture: FleetSnapshot, idle_after: timedelta = IDLE_AFTER) -> None:
        self._idle_after = idle_after
        self._memory = FleetMemory(picture)
        self._neighbours = NeighbourCheck(self._memory)
        self._nodes: dict[str, _NodeCandidates] = defaultdict(_NodeCandidates)
        for card in classify_gpus(picture, idle_after):
            self._nodes[card.gpu.node.name].add(card)
        # Spots that no scheduler has: the empty by node, and the held by their kind, the emptiest first.
        self._empty: dict[str, list[PlacementCandidate]] = defaultdict(list)
        self._held: dict[GpuConditions, list[tuple[str, PlacementCandidate]]] = defaultdict(list)
        for name, node in self._nodes.items():
            for spot in (spot for spot in node.spots if not spot.seat.allocated_to):
                if spot.seat.holders:
                    self._held[spot.now.emptied].append((name, spot))
                else:
                    self._empty[name].append(spot)
        for alike in self._held.values():
            alike.sort(key=lambda pair: pair[1].now.taken_bytes)

    def more_replicas(
        self, endpoint: EndpointView, without_nodes: Collection[str] = (), without_gpus: Collection[str] = ()
    ) -> Placement:
        """`without_gpus` takes the `gpus` of places that were already given to another endpoint."""
        wish = self.request_like(endpoint)
        return self.place(wish, without_nodes, without_gpus) if isinstance(wish, PlacementRequest) else wish

    def request_like(self, endpoint: EndpointView) -> PlacementRequest | Placement:
        """Or else the answer that says why its room cannot be told."""
        name = endpoint.row.name
        if endpoint.row.spec.runpod:
            return Placement.unknown(name, f"{name} runs on RunPod's cards, and not on this fleet's.")
        if (wish := request_for_endpoint(endpoint, self._memory)) is None:
            why = f"No GPU of {name} is known, so neither is what a replica needs. Run an agent on its node."
            return Placement.unknown(name, why)
        return wish

    def empty_placements(self, wish: PlacementRequest) -> Iterator[ReplicaPlacement]:
        """The places with which `place` begins: sure, and on empty cards. Each is worked out only when it is wanted."""
        for name, spots in self._empty.items():
            if len(spots) >= wish.gpu_count:
                groups = _grouped([_Option(spot, self._fit(wish, spot)) for spot in spots], wish.gpu_count)
                yield from (_replica_placement(name, group) for group in groups if _all_start(group))

    def places(
        self, wish: PlacementRequest, without_nodes: Collection[str] = (), without_gpus: Collection[str] = ()
    ) -> list[ReplicaPlacement]:
        """Those of `place`, without a look at the nodes that have too few cards with room."""
        counts = Counter({name: len(spots) for name, spots in self._empty.items()})
        for alike in self._held.values():
            counts.update(name for name, _ in takewhile(lambda pair: wish.starts_beside(pair[1].now), alike))
        return _best_first(
            place
            for name in sorted(name for name, count in counts.items() if count >= wish.gpu_count)
            if name not in without_nodes
            for place in self._on_node(wish, name, self._nodes[name], without_gpus)[1]
        )

    def place(
        self, wish: PlacementRequest, without_nodes: Collection[str] = (), without_gpus: Collection[str] = ()
    ) -> Placement:
        found = [
            self._on_node(wish, name, node, without_gpus)
            for name, node in self._nodes.items()
            if name not in without_nodes
        ]
        nodes = sorted((room for room, _ in found), key=lambda room: (-room.starts, -room.uncertain, -room.if_released))
        return Placement(
            subject=wish.subject,
            gpus_per_replica=wish.gpu_count,
            starts=sum(room.starts for room in nodes),
            uncertain=sum(room.uncertain for room in nodes),
            if_released=sum(room.if_released for room in nodes),
            places=_best_first(place for _, here in found for place in here),
            nodes=nodes,
            assumptions=[
                *wish.notes,
                "A replica stays within one node and on like cards. A card or MIG slice takes one new replica at most.",
                "A card in use is offered only if no scheduler has it, and its engines could still restart.",
                f"A holder is idle after {describe_duration(self._idle_after)} with no tokens, or no other work.",
                "Only GPU memory is counted: not RAM, disk, CPUs or the links between cards.",
            ],
        )

    def _on_node(
        self, wish: PlacementRequest, name: str, node: _NodeCandidates, taken: Collection[str]
    ) -> tuple[NodePlacement, list[ReplicaPlacement]]:
        offers = [_Option(spot, self._fit(wish, spot)) for spot in node.spots if spot.uuid not in taken]
        groups = _grouped(offers, wish.gpu_count)
        placed = {spot.uuid for group in groups for spot, _ in group}
        too_few = f"It would do, but a replica needs {wish.gpu_count} like cards on one node."
        why_not = node.ruled_out + Counter(
            fit.reason if fit.verdict is FitVerdict.WILL_NOT_START else too_few
            for spot, fit in offers
            if spot.uuid not in placed
        )
        starts = sum(map(_all_start, groups))
        freed = list(filter(_all_start, _grouped([_released(wish, offer) for offer in offers], wish.gpu_count)))
        idle = [holder.name for group in freed for spot, _ in group if spot.released for holder in spot.seat.holders]
        room = NodePlacement(
            node=name,
            gpus=node.gpus,
            starts=starts,
            uncertain=len(groups) - starts,
            if_released=max(0, len(freed) - starts),
            idle_holders=list(dict.fromkeys(idle)) if len(freed) > starts else [],
            why_not=[f"{count} GPU{'s' * (count > 1)}: {why}" for why, count in why_not.most_common()],
        )
        return room, [_replica_placement(name, group) for group in groups]

    def _fit(self, wish: PlacementRequest, spot: PlacementCandidate) -> GpuFit:
        seat = spot.seat
        if seat.allocated_to:
            return GpuFit(FitVerdict.WILL_NOT_START, f"Allocated to {seat.allocated_to}.")
        if not seat.holders:
            fit = wish.fit(spot.now)
            return fit.doubted(f"It would start, but {seat.doubt}.") if seat.doubt else fit
        # One that is between two launches has yet to take what it will.
        is_expected = any(holder.memory_bytes == 0 for holder in seat.holders)
        if (
            is_expected
            or seat.doubt
            or not wish.starts_beside(spot.now)
            or (fit := wish.fit(spot.now)).takes_bytes is None
        ):
            return GpuFit(FitVerdict.WILL_NOT_START, f"Held by {spot.held_by}.")
        return self._neighbours.beside(seat, spot.pool, spot.now, fit)


def more_replicas(endpoint: EndpointView, picture: FleetSnapshot, without_nodes: Collection[str] = ()) -> Placement:
    """How many more replicas of a running endpoint the fleet could hold, and where."""
    return PlacementSearch(picture).more_replicas(endpoint, without_nodes)


def _best_first(places: Iterable[ReplicaPlacement]) -> list[ReplicaPlacement]:
    return sorted(places, key=lambda place: (place.verdict is not FitVerdict.STARTS, bool(place.shares_with)))


def _released(wish: PlacementRequest, offer: _Option) -> _Option:
    """An endpoint gains nothing by giving up a replica of its own."""
    spot = offer.spot
    if spot.released is None or any(holder.endpoint == wish.subject for holder in spot.seat.holders):
        return offer
    return _Option(spot, wish.fit(spot.released))


def _all_start(group: Sequence[_Option]) -> bool:
    return all(offer.fit.verdict is FitVerdict.STARTS for offer in group)


def _grouped(offers: Sequence[_Option], size: int) -> list[list[_Option]]:
    """The sure and the empty first, so that a doubtful card spoils as few groups as can be."""
    alike: dict[GpuKind, list[_Option]] = defaultdict(list)
    for offer in sorted(offers, key=lambda one: (one.fit.verdict is not FitVerdict.STARTS, bool(one.spot.held_by))):
        if offer.fit.verdict is not FitVerdict.WILL_NOT_START:
            alike[offer.spot.now.kind].append(offer)
    return [row[at : at + size] for row in alike.values() for at in range(0, len(row) - size + 1, size)]


def _replica_placement(node: str, group: Sequence[_Option]) -> ReplicaPlacement:
    worst = min((offer.fit for offer in group), key=lambda fit: (fit.verdict is FitVerdict.STARTS, fit.kv_tokens or 0))
    return ReplicaPlacement(
        node=node,
        gpu_type=group[0].spot.now.kind.name,
        gpus=[spot.uuid for spot, _ in group],
        labels=[spot.label for spot, _ in group],
        verdict=worst.verdict,
        reason=worst.reason,
        kv_tokens=worst.kv_tokens,
        shares_with=list(dict.fromkeys(holder.name for spot, _ in group for holder in spot.seat.holders)),
    )
