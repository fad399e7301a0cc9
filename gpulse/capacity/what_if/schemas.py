"""The question, and its answer."""

from enum import StrEnum
from typing import Annotated

from pydantic import BaseModel, Field

from gpulse.capacity.forecast.schemas import DEFAULT_HEADROOM_PERCENT, CapacityBasis, Headroom, LoadUnit
from gpulse.common.names import TextLine


class WhatIfScenario(BaseModel):
    node: TextLine = ""  # that is lost
    growth: Annotated[float, Field(ge=0.01, le=1000, allow_inf_nan=False)] = 1  # a factor on every peak
    headroom_percent: Headroom = DEFAULT_HEADROOM_PERCENT


class WhatIfVerdict(StrEnum):
    """The worst first."""

    DOWN = "down"
    BELOW_MIN_READY = "below-min-ready"
    OVERLOADED = "overloaded"
    TIGHT = "tight"
    CANNOT_TELL = "cannot-tell"
    FINE = "fine"

    @property
    def rank(self) -> int:
        return [*WhatIfVerdict].index(self)


class EndpointImpact(BaseModel):
    endpoint: str
    verdict: WhatIfVerdict
    reason: str
    replicas: int | None
    replicas_left: int | None
    min_ready: int
    min_ready_holds: bool | None
    unit: LoadUnit | None
    peak: float | None  # last week's, times the growth
    capacity_left: float | None
    basis: CapacityBasis | None
    replicas_to_add: int  # for certain
    replicas_to_add_at_most: int | None  # more than that where the capacity is a floor, and None where it is unknown
    room_for: int | None = None  # how many of the most would start. None if none is needed, or that cannot be told
    might_fit: int = 0  # more, on GPUs where it is not sure that one would start
    places: list[str] = []
    notes: list[str] = []

    @property
    def wanted(self) -> int:
        return self.replicas_to_add_at_most or self.replicas_to_add

    def has_room(self, replicas: int) -> bool | None:
        if self.room_for is None or self.room_for < replicas <= self.room_for + self.might_fit:
            return None
        return self.room_for >= replicas


class WhatIf(BaseModel):
    items: list[EndpointImpact]
    count: int
    scenario: WhatIfScenario
    assumptions: list[str]


class NodeLoss(BaseModel):
    node: str
    verdict: WhatIfVerdict  # the worst of its endpoints'
    replicas_lost: int
    replicas_to_add: int
    has_room: bool | None  # for those. None if none is needed, or that cannot be told
    endpoints: list[EndpointImpact]  # those with a replica on it
