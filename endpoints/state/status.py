"""Defines `Status`, a state with its reason and cause, and the groups of states."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from endpoints.models import State
from endpoints.state.stall import Stall
from gpulse.clients.platforms.base import PlatformProblem

READY_STATES = (State.SERVING, State.SATURATED, State.SLEEPING)
OUTAGE_STATES = (State.DOWN, State.STUCK, State.CRASH_LOOPING)
AVAILABLE_STATES = (
    *READY_STATES,
    State.DEGRADED,
    State.SCALED_TO_ZERO,
)  # a request would be served


class UnknownCause(StrEnum):
    """The fault that makes a state `unknown`. A replica that is not probed, or not checked yet, has no cause."""

    PLATFORM_UNREADABLE = "platform-unreadable"
    NOT_CHECKED = "not-checked"
    NO_ROUTE = "no-route"
    HEALTH_UNCLEAR = "health-unclear"
    METRICS_UNREADABLE = "metrics-unreadable"
    PODS_VANISHED = "pods-vanished"


@dataclass(frozen=True)
class Status:
    state: State
    reason: str = ""
    cause: str = ""  # the cause code of an outage, or an UnknownCause
    stall: Stall | None = None
    trouble: PlatformProblem | None = None  # set if the platform knows what is wrong
    since: datetime | None = None  # of a failing state: the best estimate of when its impact began
    is_unverified: bool = False  # it responds, but no generation probe or token counter shows that it generates

    @property
    def is_outage(self) -> bool:
        """Return whether this is an outage. `starting` counts only after a failure, and only then has a `since`."""
        return self.state in OUTAGE_STATES or (self.state == State.STARTING and self.since is not None)


def earliest_since(statuses: Iterable[Status]) -> datetime | None:
    """Return when the first of these failures began."""
    return min((status.since for status in statuses if status.since), default=None)
