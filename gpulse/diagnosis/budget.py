"""The arithmetic of one engine's memory budget on one card."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpulse.common.sizes import GIB, MIB
from gpulse.diagnosis.accounting import MemoryAccounting
from gpulse.diagnosis.launch import Launch

# A CUDA context takes 0.25 to 0.55 GiB before vLLM looks at free memory, and CUDA graphs 0.1 to 1 GiB. A finding
# uses the end of each range that makes it certain; advice uses the end that makes it safe.
MIN_CONTEXT_BYTES, TYPICAL_CONTEXT_BYTES, MAX_CONTEXT_BYTES = 0.25 * GIB, 0.4 * GIB, 0.55 * GIB
TYPICAL_GRAPH_BYTES, MAX_GRAPH_BYTES = 0.5 * GIB, 1.0 * GIB
MAX_ADVISED_UTILIZATION = 0.95
# Less than this, held by others, is a display server or a monitor rather than a tenant.
NEGLIGIBLE_BYTES = 256 * MIB
_MARGIN = 0.02
_TGI_DEFAULT = 1.0


@dataclass(frozen=True)
class GpuTenant:
    """An engine, as far as one card is concerned."""

    id: str
    name: str
    setting: float | None  # None where it is unset, or out of sight
    setting_source: str
    settings_known: bool  # whether an absent setting means the default
    version: str | None
    accounting: MemoryAccounting | None
    explicit_kv: bool = False
    eager: bool = False
    asleep: bool = False
    held_bytes: int | None = None
    engine: str = "vllm"  # for another, `setting` is its own fraction and `accounting` is None
    launch: Launch = field(default_factory=Launch)

    @property
    def utilization(self) -> float | None:
        if self.setting is None and self.settings_known and self.accounting:
            return self.accounting.default_utilization
        if self.setting is None and self.settings_known and self.engine == "tgi":
            return _TGI_DEFAULT
        return self.setting

    @property
    def is_elastic(self) -> bool:
        return bool(self.accounting and self.accounting.elastic)

    @property
    def has_graphs_outside(self) -> bool:
        return bool(self.accounting and self.accounting.graphs_outside_budget and not self.eager)


@dataclass(frozen=True)
class MemoryHolder:
    """A process on the card."""

    name: str
    memory_bytes: int | None
    tenant_id: str | None = None
    is_orphan: bool = False  # the worker of an engine that has ended


@dataclass(frozen=True)
class GpuMemoryUsage:
    """A GPU or a MIG slice. `holders` is None where its processes cannot be listed."""

    name: str
    total_bytes: int
    reserved_bytes: int | None
    used_bytes: int | None
    holders: Sequence[MemoryHolder] | None
    tenants: Sequence[GpuTenant]

    @property
    def usable_bytes(self) -> int:
        """CUDA's total, of which the setting is a share. It already leaves out what the driver reserves."""
        return self.total_bytes - (self.reserved_bytes or 0)


@dataclass(frozen=True)
class ReservedMemoryGuideline:
    """Where the driver reserves over `reserved_limit` of a card, leave that and `headroom` unasked for."""

    reserved_limit: float = 0.10
    headroom: float = 0.10


@dataclass(frozen=True)
class MemoryBudget:
    card: GpuMemoryUsage
    tenant: GpuTenant
    utilization: float
    guideline: ReservedMemoryGuideline

    @property
    def bytes(self) -> float:
        return self.utilization * self.card.usable_bytes

    @property
    def others(self) -> list[MemoryHolder]:
        """The processes outside the engine's tree, largest first. Empty unless its own can be told from them."""
        if self.tenant.held_bytes is None:
            return []
        others = [h for h in self.card.holders or [] if h.tenant_id != self.tenant.id and h.memory_bytes]
        return sorted(others, key=lambda holder: -(holder.memory_bytes or 0))

    @property
    def others_bytes(self) -> int:
        return sum(holder.memory_bytes or 0 for holder in self.others)

    @property
    def unattributed_bytes(self) -> int | None:
        """In use, but by no process that we can see. None where the engine's own share is unknown."""
        if self.tenant.held_bytes is None or self.card.used_bytes is None:
            return None
        return max(0, self.card.used_bytes - self.tenant.held_bytes - self.others_bytes)

    @property
    def free_at_restart_bytes(self) -> float:
        return self.card.usable_bytes - self.others_bytes - MIN_CONTEXT_BYTES

    @property
    def outside_bytes(self) -> float:
        """What the budget leaves on the card for the context and, in some releases, the graphs."""
        charged = self.tenant.accounting and self.tenant.accounting.charges_other_processes
        return self.card.usable_bytes - self.bytes - (0 if charged else self.others_bytes)

    @property
    def typical_overhead_bytes(self) -> float:
        return TYPICAL_CONTEXT_BYTES + (TYPICAL_GRAPH_BYTES if self.tenant.has_graphs_outside else 0)

    @property
    def max_overhead_bytes(self) -> float:
        return MAX_CONTEXT_BYTES + (MAX_GRAPH_BYTES if self.tenant.has_graphs_outside else 0)

    @property
    def reserved_share(self) -> float:
        return (self.card.reserved_bytes or 0) / self.card.total_bytes

    @property
    def guideline_utilization(self) -> float | None:
        if self.reserved_share <= self.guideline.reserved_limit:
            return None
        return round(1 - self.reserved_share - self.guideline.headroom, 2)

    @property
    def max_utilization(self) -> float:
        """The highest setting for which the whole budget is free at start-up."""
        return max(0.0, round_down(self.free_at_restart_bytes / self.card.usable_bytes, 3))

    @property
    def safe_utilization(self) -> float:
        """A setting that raises no finding here. It may be zero or less, when the card has no room at all."""
        room = self.outside_bytes + self.bytes - (self.unattributed_bytes or 0) - self.max_overhead_bytes
        default = self.tenant.accounting.default_utilization if self.tenant.accounting else 0.9
        limits = [round_down(room / self.card.usable_bytes - _MARGIN, 2), min(default, MAX_ADVISED_UTILIZATION)]
        if (guideline := self.guideline_utilization) is not None:
            limits.append(guideline)
        return min(limits)


def round_down(value: float, digits: int) -> float:
    scale: int = 10**digits
    return math.floor(value * scale + 1e-9) / scale
