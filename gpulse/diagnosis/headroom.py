"""Calculates the headroom that SGLang's and TGI's memory fractions leave.

Unlike vLLM, both engines size their KV cache from the memory that is free when they start.
"""

from dataclasses import dataclass

from gpulse.common.sizes import GIB, MIB, describe_size
from gpulse.diagnosis.budget import MIN_CONTEXT_BYTES, MemoryBudget, round_down

_SGLANG_FLOOR = 1.5 * GIB  # the least headroom that SGLang's default fraction ever leaves
# SGLang's default --chunked-prefill-size, for GPUs below each size.
_SGLANG_CHUNKS = ((20 * GIB, 2048), (60 * GIB, 4096), (160 * GIB, 8192), (float("inf"), 16384))
_TGI_WIGGLE_ROOM = 0.90
_TGI_FLOOR = 1.0 * GIB


@dataclass(frozen=True)
class Headroom:
    """The GPU memory that an engine leaves for `purpose`, and the minimum that it needs."""

    purpose: str
    left_bytes: float
    min_bytes: float
    safe_fraction: float
    evidence: list[str]


def headroom_of(budget: MemoryBudget) -> Headroom:
    return _sglang_headroom(budget) if budget.tenant.engine == "sglang" else _tgi_headroom(budget)


def _sglang_headroom(budget: MemoryBudget) -> Headroom:
    tenant, usable = budget.tenant, budget.gpu.usable_bytes
    free = max(1.0, budget.free_at_restart_bytes)
    chunk = tenant.launch.count("chunked-prefill-size") or next(size for top, size in _SGLANG_CHUNKS if usable < top)
    typical = max((512 + 1.5 * max(chunk, 2048)) * MIB, 10 * GIB if usable > 60 * GIB else 0)
    # SGLang's own estimate of the headroom is generous, and many deployments run well on half of it. If SGLang chose
    # the fraction itself, only `_SGLANG_FLOOR` is required.
    is_chosen_by_user = tenant.launch.utilization is not None
    minimum = max(_SGLANG_FLOOR, min(typical, free / 6) / 4 if is_chosen_by_user else 0)
    return Headroom(
        "activations and CUDA graphs",
        free * (1 - budget.utilization),
        minimum,
        round_down(1 - typical / free, 2),
        [
            f"SGLang gives {budget.utilization:g} ({tenant.setting_source}) of what is free when it starts, now"
            f" {describe_size(free)}, to weights and the KV cache. Activations and graphs must fit in the rest.",
            f"SGLang's rule of thumb sets aside about {describe_size(typical)} for them on this GPU.",
        ],
    )


def _tgi_headroom(budget: MemoryBudget) -> Headroom:
    usable = budget.gpu.usable_bytes
    try:
        wiggle = float(budget.tenant.launch.environment.get("TGI_WIGGLE_ROOM", ""))
    except ValueError:
        wiggle = _TGI_WIGGLE_ROOM
    wiggle = wiggle if 0 < wiggle <= 1 else _TGI_WIGGLE_ROOM
    typical = usable * (1 - _TGI_WIGGLE_ROOM)
    return Headroom(
        "CUDA graphs and peaks",
        usable * (1 - budget.utilization * wiggle),
        min(max(_TGI_FLOOR, typical / 4), typical - MIN_CONTEXT_BYTES),
        min(1.0, round_down(_TGI_WIGGLE_ROOM / wiggle, 2)),
        [
            f"TGI fills the GPU with KV cache up to {budget.utilization:g} (its fraction) x {wiggle:g}"
            " (TGI_WIGGLE_ROOM) of it.",
            f"TGI's defaults leave {describe_size(typical)}.",
        ],
    )
