"""Query and response schemas of what-if scenarios."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from pydantic import BaseModel, Field

from gpulse.capacity.forecast.schemas import DEFAULT_HEADROOM_PERCENT, CapacityBasis, Headroom, LoadUnit
from gpulse.common.names import TextLine
from gpulse.core.api.pagination import Page

HistoryUntil = Annotated[datetime, Field(description="Every peak and capacity is based on the load up to this time.")]


class WhatIfScenario(BaseModel):
    node: TextLine = ""  # the node to lose
    growth: Annotated[float, Field(ge=0.01, le=1000, allow_inf_nan=False)] = 1  # a factor on every peak
    headroom_percent: Headroom = DEFAULT_HEADROOM_PERCENT


class WhatIfVerdict(StrEnum):
    """How an endpoint fares in a scenario. Members are ordered from worst to best."""

    DOWN = "down"
    BELOW_MIN_READY = "below-min-ready"
    OVERLOADED = "overloaded"
    TIGHT = "tight"
    CANNOT_TELL = "cannot-tell"
    FINE = "fine"

    @property
    def rank(self) -> int:
        return _RANKS[self]


_RANKS = {verdict: rank for rank, verdict in enumerate(WhatIfVerdict)}


class EndpointImpact(BaseModel):
    endpoint: str
    verdict: WhatIfVerdict
    reason: str
    replicas: int | None
    replicas_left: int | None
    min_ready: int
    min_ready_holds: bool | None
    unit: LoadUnit | None
    peak: float | None  # last week's peak, times the growth
    capacity_left: float | None
    basis: CapacityBasis | None
    replicas_to_add: int  # the number that is certainly needed
    replicas_to_add_at_most: int | None  # higher if the capacity is a lower bound; None if it is unknown
    room_for: int | None = None  # how many replicas to add would start; None if none is needed, or if unknown
    might_fit: int = 0  # further replicas that might start
    places: list[str] = []
    notes: list[str] = []

    @property
    def wanted(self) -> int:
        """Return the most replicas that may be needed."""
        return self.replicas_to_add_at_most or self.replicas_to_add

    def has_room(self, replicas: int) -> bool | None:
        """Return whether `replicas` more replicas fit in the fleet, or None if that is uncertain."""
        if self.room_for is None or self.room_for < replicas <= self.room_for + self.might_fit:
            return None
        return self.room_for >= replicas


class WhatIf(BaseModel):
    items: list[EndpointImpact]
    count: int
    scenario: WhatIfScenario
    assumptions: list[str]
    history_until: HistoryUntil


class NodeLoss(BaseModel):
    node: str
    verdict: WhatIfVerdict  # the worst verdict among its endpoints
    replicas_lost: int
    replicas_to_add: int
    has_room: bool | None  # for the replicas to add; None if none is needed, or if unknown
    endpoints: list[EndpointImpact]  # the endpoints with a replica on the node


class NodeLosses(Page[NodeLoss]):
    history_until: HistoryUntil
