"""What the server and the probe process send each other: calls to make, and the events that each call reports."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

MAX_DELAY = timedelta(seconds=5)  # no call waits longer for its start, which matters if the clock is set back


@dataclass(frozen=True)
class Sent:
    """A generation probe is being sent."""


@dataclass(frozen=True)
class StillWaiting:
    """A generation probe has got no token since its previous event."""

    sent_at: datetime
    at: datetime


@dataclass(frozen=True)
class Finished:
    result: Any
    started_at: datetime
    at: datetime


@dataclass(frozen=True)
class Interrupted:
    """Replaces a result that is invalid because gpulse was suspended or had lost its own network."""

    start: datetime
    end: datetime


@dataclass(frozen=True)
class Lost:
    """The probe process ended before the call did, which says nothing about the call's target."""

    at: datetime
    retry_at: datetime


Event = Sent | StillWaiting | Finished | Interrupted | Lost


@dataclass(frozen=True)
class Call:
    """One health check, generation probe or poll for the probe process to make."""

    description: str  # for the log
    start_at: datetime
    run: Callable[[], AsyncIterator[Event]] = field(repr=False)  # is pickled, so a `partial` of a Django-free function
    times_tokens: bool = False


# The server numbers its calls. Each call and event is pickled alone, so one that cannot be affects no other.
Calls = dict[int, bytes]
Events = list[tuple[int, bytes | None]]  # None says that the call has ended
