"""The classes of supply, and who holds a card."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from fleet.memory_pools import MemoryPool
from fleet.models import Gpu


class GpuUse(StrEnum):
    SERVING = "serving"
    OTHER_WORK = "other-work"
    IDLE = "idle"
    FREE = "free"
    UNHEALTHY = "unhealthy"
    UNKNOWN = "unknown"

    @property
    def caption(self) -> str:
        return "Held but idle" if self is GpuUse.IDLE else self.replace("-", " ").capitalize()


# A card is idle only if all its holders are known to be.
_PRECEDENCE = (GpuUse.SERVING, GpuUse.OTHER_WORK, GpuUse.UNKNOWN, GpuUse.IDLE, GpuUse.FREE)


def dominant_use(uses: Iterable[GpuUse]) -> GpuUse:
    return min(uses, key=_PRECEDENCE.index, default=GpuUse.FREE)


@dataclass(frozen=True)
class GpuHolder:
    name: str
    use: GpuUse
    reason: str  # completes its name: "served tokens 5 s ago"
    memory_bytes: int | None = None
    endpoint: str | None = None
    user: str | None = None
    engine_id: str | None = None


@dataclass(frozen=True)
class GpuSlot:
    """What can be handed out by itself: a card, or one MIG slice."""

    pool: MemoryPool | None  # None where its size cannot be read
    holders: Sequence[GpuHolder]
    allocated_to: str | None = None  # "Slurm job 12"
    doubt: str | None = None  # why it cannot be promised, however empty it is
    desktop_bytes: int = 0

    @property
    def use(self) -> GpuUse:
        return (
            GpuUse.UNKNOWN if self.doubt and not self.holders else dominant_use(holder.use for holder in self.holders)
        )


@dataclass(frozen=True)
class ClassifiedGpu:
    gpu: Gpu
    use: GpuUse
    reason: str
    seats: Sequence[GpuSlot] = ()  # none where nothing current is known of it

    @property
    def holders(self) -> list[GpuHolder]:
        return [holder for seat in self.seats for holder in seat.holders]

    @property
    def type(self) -> str:
        return self.gpu.name.removeprefix("NVIDIA ") or "unknown type"
