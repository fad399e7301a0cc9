"""One endpoint in one scenario, as a pure function."""

from dataclasses import dataclass, field

from gpulse.capacity.forecast.formatting import format_amount, format_count
from gpulse.capacity.forecast.replica_capacity import replicas_for
from gpulse.capacity.forecast.schemas import LoadUnit, ReplicaCapacity
from gpulse.capacity.what_if.schemas import EndpointImpact, WhatIfScenario, WhatIfVerdict


@dataclass(frozen=True)
class ReplicaLocation:
    """A replica, or another part of an endpoint such as a router."""

    nodes: frozenset[str]  # empty where they are not known
    is_ready: bool = True
    serves: bool = True
    part: str | None = None


@dataclass(frozen=True)
class EndpointBaseline:
    """An endpoint as it is."""

    name: str
    replicas: int | None
    seats: list[ReplicaLocation]  # none for a serverless one
    min_ready: int = 1
    unit: LoadUnit | None = None
    peak: float | None = None
    capacity: ReplicaCapacity | None = None
    warnings: list[str] = field(default_factory=list)

    def is_on(self, node: str) -> bool:
        return any(node in seat.nodes for seat in self.seats)


def impact_of(standing: EndpointBaseline, scenario: WhatIfScenario) -> EndpointImpact:
    capacity, seats = standing.capacity, [seat for seat in standing.seats if seat.serves]
    kept = [seat for seat in seats if scenario.node not in seat.nodes]
    lost, ready = len(seats) - len(kept), sum(seat.is_ready for seat in kept)
    left = None if standing.replicas is None else standing.replicas - lost
    peak = None if standing.peak is None else standing.peak * scenario.growth
    capacity_left = capacity.expected * left if capacity and left is not None else None

    least = max(0, standing.min_ready - len(kept)) if lost else 0
    most = least if peak == 0 else None
    if capacity and peak and capacity_left is not None and left is not None:
        most = max(least, replicas_for(peak, capacity, scenario.headroom_percent) - left)
        if not capacity.is_floor:
            least = most
        elif peak <= capacity_left:
            most = least

    unplaced = sum(not seat.nodes for seat in seats) if scenario.node else 0
    if gone := _lost_part_reason(standing, scenario.node):
        verdict, reason = WhatIfVerdict.DOWN, gone
    elif lost and ready < standing.min_ready:
        verdict = WhatIfVerdict.BELOW_MIN_READY
        reason = f"It is left with {format_count(ready, 'ready replica')}, and needs {standing.min_ready}."
    else:
        verdict, reason = _under_load(standing, peak, capacity_left, scenario.headroom_percent)
    if unplaced and verdict is WhatIfVerdict.FINE:
        verdict, reason = WhatIfVerdict.CANNOT_TELL, "It is fine unless it runs on that node."
    notes = [f"The node of {format_count(unplaced, 'replica')} is not known, and is taken to be another."] * bool(
        unplaced
    )
    notes += [f"Not ready now: {format_count(len(kept) - ready, 'replica')} of those left."] * (ready < len(kept))
    return EndpointImpact(
        endpoint=standing.name,
        verdict=verdict,
        reason=reason,
        replicas=standing.replicas,
        replicas_left=left,
        min_ready=standing.min_ready,
        min_ready_holds=ready >= standing.min_ready if seats else None,
        unit=standing.unit,
        peak=peak,
        capacity_left=capacity_left,
        basis=capacity.basis if capacity else None,
        replicas_to_add=least,
        replicas_to_add_at_most=most,
        notes=notes + standing.warnings,
    )


def _lost_part_reason(standing: EndpointBaseline, node: str) -> str | None:
    parts = {seat.part for seat in standing.seats}
    gone = parts - {seat.part for seat in standing.seats if node not in seat.nodes}
    if not gone:
        return None
    return "No replica is left." if gone == parts else f"Nothing is left of its part {min(map(str, gone))}."


def _under_load(
    standing: EndpointBaseline, peak: float | None, left: float | None, headroom: float
) -> tuple[WhatIfVerdict, str]:
    if peak is None:
        return WhatIfVerdict.CANNOT_TELL, "Its load last week is not known."
    if peak == 0:
        return WhatIfVerdict.FINE, "It had no traffic."
    if not left or not standing.capacity:
        return WhatIfVerdict.CANNOT_TELL, "gpulse sees no replica of it, and so no capacity."
    if standing.capacity.is_floor:
        if peak <= left:
            return WhatIfVerdict.FINE, "Its replicas have served that much before."
        return (
            WhatIfVerdict.CANNOT_TELL,
            f"It has only shown {format_amount(left)} {standing.unit}. A sweep would find its limit.",
        )
    share = peak / left
    verdict = (
        WhatIfVerdict.OVERLOADED
        if share >= 1
        else WhatIfVerdict.TIGHT
        if share > 1 - headroom / 100
        else WhatIfVerdict.FINE
    )
    return verdict, f"Its peak takes {share:.0%} of its capacity."
