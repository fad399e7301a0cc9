"""Tries a wish on every card of the fleet, and groups those that take it into replicas."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import takewhile
from typing import NamedTuple

from endpoints.memory.breakdowns import FleetMemory
from endpoints.snapshot import EndpointView, Picture
from gpulse.capacity.placement.answers import NodeRoom, Place, Placement
from gpulse.capacity.placement.candidates import Spot
from gpulse.capacity.placement.neighbours import Neighbours
from gpulse.capacity.placement.request import Fit, Kind, Situation, Wish
from gpulse.capacity.placement.request_builders import wish_like
from gpulse.capacity.supply.gpus import IDLE_AFTER, classify
from gpulse.capacity.supply.uses import Card, Use
from gpulse.common.durations import describe_duration
from gpulse.diagnosis.memory.fit import Verdict


class _Offer(NamedTuple):
    spot: Spot
    fit: Fit


@dataclass
class _Node:
    gpus: int = 0
    spots: list[Spot] = field(default_factory=list)
    ruled_out: Counter[str] = field(default_factory=Counter)  # whatever is to be placed

    def add(self, card: Card) -> None:
        self.gpus += 1
        if card.use is Use.UNHEALTHY or not card.seats:
            self.ruled_out[f"Unhealthy. {card.reason}" if card.use is Use.UNHEALTHY else card.reason] += 1
            return
        for seat in card.seats:
            if spot := Spot.of(seat):
                self.spots.append(spot)
            else:
                self.ruled_out["Its memory cannot be read."] += 1


class Room:
    """The fleet as it stands. Make one to ask it several questions."""

    def __init__(self, picture: Picture, idle_after: timedelta = IDLE_AFTER) -> None:
        self._idle_after = idle_after
        self._memory = FleetMemory(picture)
        self._neighbours = Neighbours(self._memory)
        self._nodes: dict[str, _Node] = defaultdict(_Node)
        for card in classify(picture, idle_after):
            self._nodes[card.gpu.node.name].add(card)
        # Spots that no scheduler has: the empty by node, and the held by their kind, the emptiest first.
        self._empty: dict[str, list[Spot]] = defaultdict(list)
        self._held: dict[Situation, list[tuple[str, Spot]]] = defaultdict(list)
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
        wish = self.wish_like(endpoint)
        return self.place(wish, without_nodes, without_gpus) if isinstance(wish, Wish) else wish

    def wish_like(self, endpoint: EndpointView) -> Wish | Placement:
        """Or else the answer that says why its room cannot be told."""
        name = endpoint.row.name
        if endpoint.row.spec.runpod:
            return Placement.unknown(name, f"{name} runs on RunPod's cards, and not on this fleet's.")
        if (wish := wish_like(endpoint, self._memory)) is None:
            why = f"No GPU of {name} is known, so neither is what a replica needs. Run an agent on its node."
            return Placement.unknown(name, why)
        return wish

    def empty_places(self, wish: Wish) -> Iterator[Place]:
        """The places with which `place` begins: sure, and on empty cards. Each is worked out only when it is wanted."""
        for name, spots in self._empty.items():
            if len(spots) >= wish.gpu_count:
                groups = _grouped([_Offer(spot, self._fit(wish, spot)) for spot in spots], wish.gpu_count)
                yield from (_place(name, group) for group in groups if _starts(group))

    def places(
        self, wish: Wish, without_nodes: Collection[str] = (), without_gpus: Collection[str] = ()
    ) -> list[Place]:
        """Those of `place`, without a look at the nodes that have too few cards with room."""
        counts = Counter({name: len(spots) for name, spots in self._empty.items()})
        for alike in self._held.values():
            counts.update(name for name, _ in takewhile(lambda pair: wish.starts_beside(pair[1].now), alike))
        return _in_order(
            place
            for name in sorted(name for name, count in counts.items() if count >= wish.gpu_count)
            if name not in without_nodes
            for place in self._on_node(wish, name, self._nodes[name], without_gpus)[1]
        )

    def place(self, wish: Wish, without_nodes: Collection[str] = (), without_gpus: Collection[str] = ()) -> Placement:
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
            places=_in_order(place for _, here in found for place in here),
            nodes=nodes,
            assumptions=[
                *wish.notes,
                "A replica stays within one node and on like cards. A card or MIG slice takes one new replica at most.",
                "A card in use is offered only if no scheduler has it, and its engines could still restart.",
                f"A holder is idle after {describe_duration(self._idle_after)} with no tokens, or no other work.",
                "Only GPU memory is counted: not RAM, disk, CPUs or the links between cards.",
            ],
        )

    def _on_node(self, wish: Wish, name: str, node: _Node, taken: Collection[str]) -> tuple[NodeRoom, list[Place]]:
        offers = [_Offer(spot, self._fit(wish, spot)) for spot in node.spots if spot.uuid not in taken]
        groups = _grouped(offers, wish.gpu_count)
        placed = {spot.uuid for group in groups for spot, _ in group}
        too_few = f"It would do, but a replica needs {wish.gpu_count} like cards on one node."
        why_not = node.ruled_out + Counter(
            fit.reason if fit.verdict is Verdict.WILL_NOT_START else too_few
            for spot, fit in offers
            if spot.uuid not in placed
        )
        starts = sum(map(_starts, groups))
        freed = list(filter(_starts, _grouped([_released(wish, offer) for offer in offers], wish.gpu_count)))
        idle = [holder.name for group in freed for spot, _ in group if spot.released for holder in spot.seat.holders]
        room = NodeRoom(
            node=name,
            gpus=node.gpus,
            starts=starts,
            uncertain=len(groups) - starts,
            if_released=max(0, len(freed) - starts),
            idle_holders=list(dict.fromkeys(idle)) if len(freed) > starts else [],
            why_not=[f"{count} GPU{'s' * (count > 1)}: {why}" for why, count in why_not.most_common()],
        )
        return room, [_place(name, group) for group in groups]

    def _fit(self, wish: Wish, spot: Spot) -> Fit:
        seat = spot.seat
        if seat.allocated_to:
            return Fit(Verdict.WILL_NOT_START, f"Allocated to {seat.allocated_to}.")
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
            return Fit(Verdict.WILL_NOT_START, f"Held by {spot.held_by}.")
        return self._neighbours.beside(seat, spot.pool, spot.now, fit)


def more_replicas(endpoint: EndpointView, picture: Picture, without_nodes: Collection[str] = ()) -> Placement:
    """How many more replicas of a running endpoint the fleet could hold, and where."""
    return Room(picture).more_replicas(endpoint, without_nodes)


def _in_order(places: Iterable[Place]) -> list[Place]:
    return sorted(places, key=lambda place: (place.verdict is not Verdict.STARTS, bool(place.shares_with)))


def _released(wish: Wish, offer: _Offer) -> _Offer:
    """An endpoint gains nothing by giving up a replica of its own."""
    spot = offer.spot
    if spot.released is None or any(holder.endpoint == wish.subject for holder in spot.seat.holders):
        return offer
    return _Offer(spot, wish.fit(spot.released))


def _starts(group: Sequence[_Offer]) -> bool:
    return all(offer.fit.verdict is Verdict.STARTS for offer in group)


def _grouped(offers: Sequence[_Offer], size: int) -> list[list[_Offer]]:
    """The sure and the empty first, so that a doubtful card spoils as few groups as can be."""
    alike: dict[Kind, list[_Offer]] = defaultdict(list)
    for offer in sorted(offers, key=lambda one: (one.fit.verdict is not Verdict.STARTS, bool(one.spot.held_by))):
        if offer.fit.verdict is not Verdict.WILL_NOT_START:
            alike[offer.spot.now.kind].append(offer)
    return [row[at : at + size] for row in alike.values() for at in range(0, len(row) - size + 1, size)]


def _place(node: str, group: Sequence[_Offer]) -> Place:
    worst = min((offer.fit for offer in group), key=lambda fit: (fit.verdict is Verdict.STARTS, fit.kv_tokens or 0))
    return Place(
        node=node,
        gpu_type=group[0].spot.now.kind.name,
        gpus=[spot.uuid for spot, _ in group],
        labels=[spot.label for spot, _ in group],
        verdict=worst.verdict,
        reason=worst.reason,
        kv_tokens=worst.kv_tokens,
        shares_with=list(dict.fromkeys(holder.name for spot, _ in group for holder in spot.seat.holders)),
    )
