"""Calculates one engine's memory budget on one GPU, what is left outside it, and which utilization is safe.

The budget is `--gpu-memory-utilization` times the GPU's total memory. "Utilization" here always means that flag.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpulse.common.sizes import GIB, MIB
from gpulse.diagnosis.accounting import MemoryAccounting
from gpulse.diagnosis.launch import Launch

# A CUDA context takes 0.25 to 0.55 GiB before vLLM checks free memory, and CUDA graphs take 0.1 to 1 GiB. A finding
# uses the end of each range that makes the finding certain; advice uses the end that makes the advice safe.
MIN_CONTEXT_BYTES = 0.25 * GIB
TYPICAL_CONTEXT_BYTES = 0.4 * GIB
MAX_CONTEXT_BYTES = 0.55 * GIB
TYPICAL_GRAPH_BYTES = 0.5 * GIB
MAX_GRAPH_BYTES = 1.0 * GIB
MAX_ADVISED_UTILIZATION = 0.95
# Other processes that hold less than this are a display server or a monitor, not a workload.
NEGLIGIBLE_BYTES = 256 * MIB
_MARGIN = 0.02
_TGI_DEFAULT = 1.0


@dataclass(frozen=True)
class GpuTenant:
    """An engine that runs on a GPU, with its memory settings and what it holds there."""

    id: str
    name: str
    setting: float | None  # the value of the utilization flag; None if it is unset or cannot be read
    setting_source: str
    settings_known: bool  # whether all flags were read, so that a missing flag means its default
    version: str | None
    accounting: MemoryAccounting | None
    explicit_kv: bool = False
    eager: bool = False
    asleep: bool = False
    held_bytes: int | None = None
    # For an engine other than vLLM, `setting` is that engine's memory fraction and `accounting` is None.
    engine: str = "vllm"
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
    """A process that holds memory on a GPU."""

    name: str
    memory_bytes: int | None
    tenant_id: str | None = None
    is_orphan: bool = False  # a worker that is still running after its engine exited


@dataclass(frozen=True)
class GpuMemoryUsage:
    """The memory of a GPU or a MIG slice, and who uses it. `holders` is None if processes cannot be listed."""

    name: str
    total_bytes: int
    reserved_bytes: int | None
    used_bytes: int | None
    holders: Sequence[MemoryHolder] | None
    tenants: Sequence[GpuTenant]

    @property
    def usable_bytes(self) -> int:
        """Return the total memory as CUDA reports it, without the driver's reserve.

        `--gpu-memory-utilization` is a share of this total.
        """
        return self.total_bytes - (self.reserved_bytes or 0)


@dataclass(frozen=True)
class ReservedMemoryGuideline:
    """A limit on utilization for GPUs of which the driver reserves a large share.

    If the reserved share is over `reserved_limit`, engines should leave that share plus `headroom` unused.
    """

    reserved_limit: float = 0.10
    headroom: float = 0.10


@dataclass(frozen=True)
class MemoryBudget:
    """The memory that one engine's utilization setting claims on one GPU."""

    gpu: GpuMemoryUsage
    tenant: GpuTenant
    utilization: float
    guideline: ReservedMemoryGuideline

    @property
    def bytes(self) -> float:
        return self.utilization * self.gpu.usable_bytes

    @property
    def others(self) -> list[MemoryHolder]:
        """Return the processes that are not the engine's, largest first.

        The list is empty if the engine's own processes cannot be identified.
        """
        if self.tenant.held_bytes is None:
            return []
        others = [h for h in self.gpu.holders or [] if h.tenant_id != self.tenant.id and h.memory_bytes]
        return sorted(others, key=lambda holder: -(holder.memory_bytes or 0))

    @property
    def others_bytes(self) -> int:
        return sum(holder.memory_bytes or 0 for holder in self.others)

    @property
    def unattributed_bytes(self) -> int | None:
        """Return the used memory that no visible process holds, or None if the engine's own share is unknown."""
        if self.tenant.held_bytes is None or self.gpu.used_bytes is None:
            return None
        return max(0, self.gpu.used_bytes - self.tenant.held_bytes - self.others_bytes)

    @property
    def free_at_restart_bytes(self) -> float:
        return self.gpu.usable_bytes - self.others_bytes - MIN_CONTEXT_BYTES

    @property
    def _room_bytes(self) -> float:
        """Return the memory for the budget and what lies outside it. Some releases' budget includes other processes."""
        charged = self.tenant.accounting and self.tenant.accounting.charges_other_processes
        return self.gpu.usable_bytes - (0 if charged else self.others_bytes)

    @property
    def outside_bytes(self) -> float:
        """Return the memory left outside the budget for the CUDA context and, in some releases, CUDA graphs."""
        return self._room_bytes - self.bytes

    @property
    def typical_overhead_bytes(self) -> float:
        return TYPICAL_CONTEXT_BYTES + (TYPICAL_GRAPH_BYTES if self.tenant.has_graphs_outside else 0)

    @property
    def max_overhead_bytes(self) -> float:
        return MAX_CONTEXT_BYTES + (MAX_GRAPH_BYTES if self.tenant.has_graphs_outside else 0)

    @property
    def reserved_share(self) -> float:
        return (self.gpu.reserved_bytes or 0) / self.gpu.total_bytes

    @property
    def guideline_utilization(self) -> float | None:
        if self.reserved_share <= self.guideline.reserved_limit:
            return None
        return round(1 - self.reserved_share - self.guideline.headroom, 2)

    @property
    def max_utilization(self) -> float:
        """Return the highest utilization whose budget would fit at start-up, beside the smallest CUDA context."""
        return max(0.0, round_down((self._room_bytes - MIN_CONTEXT_BYTES) / self.gpu.usable_bytes, 3))

    @property
    def safe_utilization(self) -> float:
        """Return a utilization that passes gpulse's checks on this GPU. It is zero or less if the GPU has no room."""
        room = self._room_bytes - (self.unattributed_bytes or 0) - self.max_overhead_bytes
        default = self.tenant.accounting.default_utilization if self.tenant.accounting else 0.9
        limits = [round_down(room / self.gpu.usable_bytes - _MARGIN, 2), min(default, MAX_ADVISED_UTILIZATION)]
        if (guideline := self.guideline_utilization) is not None:
            limits.append(guideline)
        return min(limits)


def round_down(value: float, digits: int) -> float:
    scale: int = 10**digits
    return math.floor(value * scale + 1e-9) / scale
