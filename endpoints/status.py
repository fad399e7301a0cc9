"""A state, with its reason."""

from dataclasses import dataclass
from datetime import datetime

from clients.platforms.base import Trouble
from endpoints.models import State
from endpoints.stall import Stall

READY = (State.SERVING, State.SATURATED, State.SLEEPING)
LOST = (State.DOWN, State.STUCK, State.CRASH_LOOPING)
WELL = (*READY, State.DEGRADED, State.SCALED_TO_ZERO)  # of an endpoint: a request to it would be served


@dataclass(frozen=True)
class Status:
    state: State
    reason: str = ""
    cause: str = ""  # of an outage
    stall: Stall | None = None
    trouble: Trouble | None = None  # where it is a platform that knows what is wrong
    since: datetime | None = None  # of a failing state: the best estimate of when its impact began
