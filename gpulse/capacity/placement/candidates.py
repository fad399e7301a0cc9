"""Prepares each GPU or MIG slice for placement once, so that any number of requests can be tried on it."""

from dataclasses import dataclass, replace

from fleet.hardware import hardware_of
from fleet.memory_pools import MemoryPool
from gpulse.capacity.allocation.types import GpuSlot, GpuUse
from gpulse.capacity.placement.request import GpuConditions


@dataclass(frozen=True)
class PlacementCandidate:
    slot: GpuSlot
    pool: MemoryPool
    uuid: str
    label: str
    held_by: str
    current: GpuConditions
    released: GpuConditions | None  # the conditions if the slot's holders left; None unless all of them are idle

    @classmethod
    def of(cls, slot: GpuSlot) -> "PlacementCandidate | None":
        """Return the slot as a candidate, or None if its memory cannot be read."""
        if (pool := slot.pool) is None or (used := pool.used_bytes) is None:
            return None
        if pool.reserved_bytes is None and not slot.holders:  # An older driver counts its own reserved memory as used.
            pool, used = replace(pool, reserved_bytes=max(0, used - slot.desktop_bytes)), slot.desktop_bytes
        held, hardware = sum(holder.memory_bytes or 0 for holder in slot.holders), hardware_of(pool.gpu)
        left = max(0, used - held) if pool.is_unified else slot.desktop_bytes
        return cls(
            slot=slot,
            pool=pool,
            uuid=min(pool.slice_uuids, default=pool.gpu.uuid),
            label=f"{pool.gpu.label} {pool.slice_name}".strip(),
            held_by=", ".join(dict.fromkeys(holder.endpoint or holder.name for holder in slot.holders)),
            current=GpuConditions.of(pool, hardware, used),
            released=GpuConditions.of(pool, hardware, left) if slot.use is GpuUse.IDLE else None,
        )
