"""What `--gpu-memory-utilization` means in each vLLM release."""

import re
from dataclasses import dataclass, replace

from gpulse.diagnosis.launch import Launch

Version = tuple[int, int, int]


@dataclass(frozen=True)
class MemoryAccounting:
    default_utilization: float
    checks_free_memory: bool = False  # refuses to start unless the whole budget is free
    charges_other_processes: bool = False  # their memory comes out of its budget
    graphs_outside_budget: bool = False
    elastic: bool = False  # sizes the KV cache from what is really free after warm-up, and keeps its own margin


_V0 = MemoryAccounting(0.90, graphs_outside_budget=True)
_EARLY_V1 = MemoryAccounting(0.90, charges_other_processes=True, graphs_outside_budget=True)
_CHECKED = MemoryAccounting(0.90, checks_free_memory=True, graphs_outside_budget=True)
_GRAPHS_INSIDE = MemoryAccounting(0.92, checks_free_memory=True)
_ELASTIC = MemoryAccounting(1.0, elastic=True)

# Each row holds from its version until the row above.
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


def parse_version(text: str | None) -> Version | None:
    """None also for `0.1.dev123`, which is what any release calls itself when built without its git tags."""
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", text or "")
    if not match:
        return None
    version = (int(match[1]), int(match[2]), int(match[3] or 0))
    return version if version >= (0, 2, 0) else None


def accounting_for(version_text: str | None, launch: Launch) -> MemoryAccounting | None:
    version = parse_version(version_text) if launch.engine == "vllm" else None
    if version is None:
        return None
    if version < _V0_REMOVED and launch.environment.get("VLLM_USE_V1") == "0":
        return _V0
    rules = next(rules for since, rules in _BY_VERSION if version >= since)
    if rules.elastic and (launch.switch("enable-extensible-kv-cache") is False or _BLOCKS in launch.flags):
        rules = _GRAPHS_INSIDE
    if rules is _GRAPHS_INSIDE and launch.environment.get("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS") == "0":
        rules = replace(rules, graphs_outside_budget=True)
    return rules


def has_explicit_kv_size(launch: Launch) -> bool:
    return any(flag in launch.flags for flag in _KV_SIZE_FLAGS.get(launch.engine, ()))
