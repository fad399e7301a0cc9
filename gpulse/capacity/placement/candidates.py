"""Each card or slice as a placement sees it, worked out once for any number of questions."""

from dataclasses import dataclass, replace

from fleet.hardware import hardware_of
from fleet.memory_pools import MemoryPool
from gpulse.capacity.allocation.types import GpuSlot, GpuUse
from gpulse.capacity.placement.request import GpuConditions


@dataclass(frozen=True)
class PlacementCandidate:
    seat: GpuSlot
    pool: MemoryPool
    uuid: str
    label: str
    held_by: str
    now: GpuConditions
    released: GpuConditions | None  # without its holders, where all of them are idle

    @classmethod
    def of(cls, seat: GpuSlot) -> "PlacementCandidate | None":
        """None where its memory cannot be read."""
        if (pool := seat.pool) is None or (used := pool.used_bytes) is None:
            return None
        if pool.reserved_bytes is None and not seat.holders:  # an older driver counts its reserve as used
            pool, used = replace(pool, reserved_bytes=max(0, used - seat.desktop_bytes)), seat.desktop_bytes
        held, hardware = sum(holder.memory_bytes or 0 for holder in seat.holders), hardware_of(pool.gpu)
        left = max(0, used - held) if pool.is_unified else seat.desktop_bytes
        return cls(
            seat=seat,
            pool=pool,
            uuid=min(pool.slice_uuids, default=pool.gpu.uuid),
            label=f"{pool.gpu.label} {pool.slice_name}".strip(),
            held_by=", ".join(dict.fromkeys(holder.endpoint or holder.name for holder in seat.holders)),
            now=GpuConditions.of(pool, hardware, used),
            released=GpuConditions.of(pool, hardware, left) if seat.use is GpuUse.IDLE else None,
        )
