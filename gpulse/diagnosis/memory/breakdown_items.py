"""The lines of a ledger, and closing them so that they add up to the card."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpulse.common.sizes import MIB, describe_size
from gpulse.diagnosis.memory.estimate import FigureBasis
from gpulse.diagnosis.memory.gpus import GpuDevice
from gpulse.diagnosis.memory.sizing import RankPlan, SimulatedLaunch

_MIN_SHOWN_BYTES = 4 * MIB
UNATTRIBUTED = "an unknown holder"
LABELS = {
    "driver-reserved": "reserved by the driver",
    "other-process": "another process",
    "unattributed": UNATTRIBUTED,
    "cuda-context": "CUDA context",
    "weights": "weights",
    "activation-peak": "activation peak",
    "non-torch": "non-torch",
    "cuda-graphs": "CUDA graphs",
    "kv-cache": "KV cache",
    "engine": "the engine, not broken down",
    "stranded": "stranded by a smaller rank",
    "unused": "unused",
    "unknown": "not accounted for",
}
_ALWAYS_SHOWN = ("driver-reserved", "weights", "kv-cache")
# The least certain first: these give way when the lines come to more than there is.
_TRIM_ORDER = ("engine", "activation-peak", "cuda-graphs", "non-torch", "cuda-context", "kv-cache", "weights")


@dataclass(frozen=True)
class BreakdownItem:
    kind: str
    size_bytes: int
    basis: FigureBasis
    label: str
    owner: str | None = None  # the id of another engine that holds it


def make_item(
    kind: str, size_bytes: float, basis: FigureBasis = FigureBasis.ESTIMATED, label: str | None = None
) -> BreakdownItem:
    return BreakdownItem(kind, max(0, round(size_bytes)), basis, label or LABELS[kind])


def total_bytes_of(lines: Sequence[BreakdownItem]) -> int:
    return sum(one.size_bytes for one in lines)


def trim_to(lines: Sequence[BreakdownItem], limit: int) -> list[BreakdownItem]:
    """Estimates give way before logged figures. One that is cut is an estimate from then on."""
    result, excess = list(lines), total_bytes_of(lines) - max(0, limit)
    order = sorted(range(len(result)), key=lambda n: (_certainty(result[n]), _TRIM_ORDER.index(result[n].kind)))
    for index in order:
        if (cut := min(excess, result[index].size_bytes)) > 0:
            result[index] = replace(
                result[index], size_bytes=result[index].size_bytes - cut, basis=FigureBasis.ESTIMATED
            )
            excess -= cut
    return result


def _certainty(one: BreakdownItem) -> int:
    """The activation peak is only held while it is needed. Weights and KV cache are far better known than the rest."""
    if one.kind == "activation-peak":
        return 0
    return (one.basis is not FigureBasis.ESTIMATED) + 2 * (one.kind in ("weights", "kv-cache"))


def fill_to_gpu_total(
    device: GpuDevice,
    own: Sequence[BreakdownItem],
    stranded_bytes: float = 0,
    *,
    rest: str = "unused",
    is_held: bool = False,
) -> list[BreakdownItem]:
    """The whole card around an engine's own lines. `is_held`: those add up to what NVML says that it holds."""
    lines = [make_item("driver-reserved", min(device.reserved_bytes, device.total_bytes), device.basis)]
    for holder in device.others:
        kind = "unattributed" if holder.name == UNATTRIBUTED else "other-process"
        size = min(holder.memory_bytes or 0, device.total_bytes - total_bytes_of(lines))
        lines.append(replace(make_item(kind, size, device.basis, holder.name), owner=holder.tenant_id))
    room = device.total_bytes - total_bytes_of(lines)
    leftover = [one for one in own if one.kind == "unattributed"]
    lines += trim_to([one for one in own if one.kind != "unattributed"], room)
    lines += [
        replace(one, size_bytes=min(one.size_bytes, device.total_bytes - total_bytes_of(lines))) for one in leftover
    ]
    lines.append(make_item("stranded", min(stranded_bytes, device.total_bytes - total_bytes_of(lines))))
    lines = [one for one in lines if one.size_bytes >= _MIN_SHOWN_BYTES or one.kind in _ALWAYS_SHOWN]
    is_measured = is_held and not any(one.kind == "stranded" for one in lines)
    remainder = device.total_bytes - total_bytes_of(lines)
    return [*lines, make_item(rest, remainder, FigureBasis.MEASURED if is_measured else FigureBasis.ESTIMATED)]


def predicted_items(outcome: SimulatedLaunch, plan: RankPlan) -> list[BreakdownItem]:
    """Of a launch that would not fit, as much as would."""
    kv = outcome.kv_bytes(plan)
    own = [
        make_item("cuda-context", plan.context),
        make_item("weights", plan.weights),
        make_item("activation-peak", plan.activation),
        make_item("non-torch", plan.non_torch),
        make_item("cuda-graphs", plan.graphs),
        make_item("kv-cache", kv),
    ]
    spare = plan.available - kv if plan.block_bytes else 0
    lines = fill_to_gpu_total(plan.device, own, spare if spare > plan.block_bytes else 0)
    needed = {one.kind: one.size_bytes for one in own}
    return [
        replace(one, label=f"{one.label}, of {describe_size(needed[one.kind])} needed")
        if one.size_bytes < needed.get(one.kind, 0) - _MIN_SHOWN_BYTES
        else one
        for one in lines
    ]
