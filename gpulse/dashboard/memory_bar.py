"""The stacked bar that shows where a card's memory went."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fleet.memory_pools import size_of
from gpulse.common.sizes import GIB, MIB
from gpulse.diagnosis.memory.breakdown_items import LABELS, BreakdownItem, make_item
from gpulse.diagnosis.memory.estimate import FigureBasis
from gpulse.diagnosis.memory.results import RankOut, group_identical_ranks
from gpulse.protocol import report as schema

_MIN_REMAINDER_BYTES = 32 * MIB


@dataclass(frozen=True)
class MemorySegment:
    line: BreakdownItem
    start_percent: float
    percent: float


@dataclass(frozen=True)
class MemoryBar:
    segments: Sequence[MemorySegment]
    title: str = ""
    is_limit: bool = False


def segments(lines: Sequence[BreakdownItem]) -> list[MemorySegment]:
    result, start, total = [], 0, sum(one.size_bytes for one in lines)
    for one in lines:
        if one.size_bytes:
            result.append(MemorySegment(one, round(100 * start / total, 2), round(100 * one.size_bytes / total, 2)))
            start += one.size_bytes
    return result


def rank_bars(ranks: Sequence[RankOut], limiting: int | None) -> list[MemoryBar]:
    return [
        MemoryBar(
            segments(
                [make_item(one.name.partition(":")[0], one.gib * GIB, one.basis, one.label) for one in rank.lines]
            ),
            ": ".join(filter(None, (label, rank.gpu or "a card out of sight"))),
            is_limit,
        )
        for label, rank, is_limit in group_identical_ranks(ranks, limiting)
    ]


def usage_by_process(gpu: schema.Gpu, engine_names: Mapping[str, str]) -> list[BreakdownItem]:
    """NVML's view alone, which is cheap enough for every card of the fleet. Empty where its memory is unknown."""
    total, used = size_of(gpu), gpu.memory_used_bytes
    if not total or used is None:
        return []
    held: Counter[tuple[str, str]] = Counter()
    for process in gpu.processes or []:
        if process.engine_id:
            held["engine", engine_names.get(process.engine_id, "an engine")] += process.memory_used_bytes or 0
        else:
            name = f"{'orphaned ' * bool(process.orphaned)}{process.name or f'pid {process.pid}'}"
            held["other-process", name] += process.memory_used_bytes or 0
    parts = [(kind, label, size) for (kind, label), size in sorted(held.items())]
    if (remainder := used - held.total()) >= _MIN_REMAINDER_BYTES or not parts:
        parts.append(("unattributed", LABELS["unattributed"], remainder))

    reserved = min(gpu.memory_reserved_bytes or 0, total)
    lines, start = [make_item("driver-reserved", reserved, FigureBasis.MEASURED)], reserved
    # Processes and totals are read a moment apart, so the parts are cut to what the card says is in use.
    for kind, label, wanted in parts:
        lines.append(make_item(kind, min(wanted, min(reserved + used, total) - start), FigureBasis.MEASURED, label))
        start += lines[-1].size_bytes
    return [*lines, make_item("unused", total - start, FigureBasis.MEASURED)]
