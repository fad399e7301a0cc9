"""Describes what `--gpu-memory-utilization` means in each vLLM release."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from gpulse.diagnosis.launch import Launch

Version = tuple[int, int, int]


@dataclass(frozen=True)
class MemoryAccounting:
    """How one range of vLLM releases counts GPU memory against its budget (utilization x total memory)."""

    default_utilization: float
    checks_free_memory: bool = False  # the engine refuses to start unless its whole budget is free
    charges_other_processes: bool = False  # other processes' memory is subtracted from the engine's budget
    graphs_outside_budget: bool = False
    elastic: bool = False  # the engine sizes its KV cache from what is free after warm-up, less a margin


_V0 = MemoryAccounting(0.90, graphs_outside_budget=True)
_EARLY_V1 = MemoryAccounting(0.90, charges_other_processes=True, graphs_outside_budget=True)
_CHECKED = MemoryAccounting(0.90, checks_free_memory=True, graphs_outside_budget=True)
_GRAPHS_INSIDE = MemoryAccounting(0.92, checks_free_memory=True)
_ELASTIC = MemoryAccounting(1.0, elastic=True)

# Newest first. Each row applies from its version up to the version in the row above.
_BY_VERSION: list[tuple[Version, MemoryAccounting]] = [
    ((0, 34, 0), _ELASTIC),
    ((0, 20, 0), _GRAPHS_INSIDE),
    ((0, 9, 1), _CHECKED),
    ((0, 8, 0), _EARLY_V1),
    ((0, 0, 0), _V0),
]
_V0_REMOVED = (0, 11, 0)
_BLOCKS = "num-gpu-blocks-override"
_KV_SIZE_FLAGS = {
    "vllm": ("kv-cache-memory-bytes", _BLOCKS),
    "sglang": ("max-total-tokens",),
    "tgi": ("max-batch-total-tokens",),
}


@lru_cache(maxsize=256)
def parse_version(text: str | None) -> Version | None:
    """Parse a vLLM version, or return None.

    `0.1.dev123` also gives None, because any release built without its git tags reports that version.
    """
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", text or "")
    if not match:
        return None
    version = (int(match[1]), int(match[2]), int(match[3] or 0))
    return version if version >= (0, 2, 0) else None


def accounting_for(version_text: str | None, launch: Launch) -> MemoryAccounting | None:
    """Return the memory accounting of a vLLM launch, or None for another engine or an unknown version."""
    version = parse_version(version_text) if launch.engine == "vllm" else None
    if version is None:
        return None
    if version < _V0_REMOVED and launch.environment.get("VLLM_USE_V1") == "0":
        return _V0
    accounting = next(accounting for since, accounting in _BY_VERSION if version >= since)
    if accounting.elastic and (launch.switch("enable-extensible-kv-cache") is False or _BLOCKS in launch.flags):
        accounting = _GRAPHS_INSIDE
    if accounting is _GRAPHS_INSIDE and launch.environment.get("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS") == "0":
        accounting = replace(accounting, graphs_outside_budget=True)
    return accounting


def has_explicit_kv_size(launch: Launch) -> bool:
    return any(flag in launch.flags for flag in _KV_SIZE_FLAGS.get(launch.engine, ()))
