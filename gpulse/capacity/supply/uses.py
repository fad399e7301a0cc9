"""The classes of supply, and who holds a card."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from fleet.memory_pools import Pool
from fleet.models import Gpu


class Use(StrEnum):
    SERVING = "serving"
    OTHER_WORK = "other-work"
    IDLE = "idle"
    FREE = "free"
    UNHEALTHY = "unhealthy"
    UNKNOWN = "unknown"

    @property
    def caption(self) -> str:
        return "Held but idle" if self is Use.IDLE else self.replace("-", " ").capitalize()


# A card is idle only if all its holders are known to be.
_FOREMOST = (Use.SERVING, Use.OTHER_WORK, Use.UNKNOWN, Use.IDLE, Use.FREE)


def foremost(uses: Iterable[Use]) -> Use:
    return min(uses, key=_FOREMOST.index, default=Use.FREE)


@dataclass(frozen=True)
class Holder:
    name: str
    use: Use
    reason: str  # completes its name: "served tokens 5 s ago"
    memory_bytes: int | None = None
    endpoint: str | None = None
    user: str | None = None
    engine_id: str | None = None


@dataclass(frozen=True)
class Seat:
    """What can be handed out by itself: a card, or one MIG slice."""

    pool: Pool | None  # None where its size cannot be read
    holders: Sequence[Holder]
    allocated_to: str | None = None  # "Slurm job 12"
    doubt: str | None = None  # why it cannot be promised, however empty it is
    desktop_bytes: int = 0

    @property
    def use(self) -> Use:
        return Use.UNKNOWN if self.doubt and not self.holders else foremost(holder.use for holder in self.holders)


@dataclass(frozen=True)
class Card:
    gpu: Gpu
    use: Use
    reason: str
    seats: Sequence[Seat] = ()  # none where nothing current is known of it

    @property
    def holders(self) -> list[Holder]:
        return [holder for seat in self.seats for holder in seat.holders]

    @property
    def type(self) -> str:
        return self.gpu.name.removeprefix("NVIDIA ") or "unknown type"
