"""The possible uses of a GPU (serving, idle, free and so on), and the types that describe who holds a GPU."""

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


# Unknown ranks above idle, so that a GPU is idle only if all its holders are known to be idle.
_PRECEDENCE = (GpuUse.SERVING, GpuUse.OTHER_WORK, GpuUse.UNKNOWN, GpuUse.IDLE, GpuUse.FREE)


def dominant_use(uses: Iterable[GpuUse]) -> GpuUse:
    """Return the use of a GPU that has several holders: that of the most active holder, or free if there are none."""
    return min(uses, key=_PRECEDENCE.index, default=GpuUse.FREE)


@dataclass(frozen=True)
class GpuHolder:
    """An engine, process or scheduler job that holds a GPU."""

    name: str
    use: GpuUse
    reason: str  # follows the name in a sentence: "served tokens 5 s ago"
    memory_bytes: int | None = None
    endpoint: str | None = None
    user: str | None = None
    engine_id: str | None = None


@dataclass(frozen=True)
class GpuSlot:
    """The smallest unit that can be allocated: a whole GPU, or one MIG slice."""

    pool: MemoryPool | None  # None if the memory size cannot be read
    holders: Sequence[GpuHolder]
    allocated_to: str | None = None  # the scheduler's allocation, such as "Slurm job 12"
    doubt: str | None = None  # why the slot may be unavailable even if it is empty
    desktop_bytes: int = 0

    @property
    def use(self) -> GpuUse:
        if self.doubt and not self.holders:
            return GpuUse.UNKNOWN
        return dominant_use(holder.use for holder in self.holders)


@dataclass(frozen=True)
class ClassifiedGpu:
    gpu: Gpu
    use: GpuUse
    reason: str
    slots: Sequence[GpuSlot] = ()  # empty if there is no current reading

    @property
    def holders(self) -> list[GpuHolder]:
        return [holder for slot in self.slots for holder in slot.holders]

    @property
    def type(self) -> str:
        return self.gpu.name.removeprefix("NVIDIA ") or "unknown type"
