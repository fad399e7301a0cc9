"""The stacked bar that shows where a card's memory went."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fleet.memory_pools import size_of
from gpulse.common.sizes import GIB, MIB
from gpulse.diagnosis.memory.breakdown_items import LABELS, Line, line
from gpulse.diagnosis.memory.estimate import Basis
from gpulse.diagnosis.memory.results import RankOut, alike_together
from gpulse.protocol import report as schema

_SMALLEST_REMAINDER = 32 * MIB


@dataclass(frozen=True)
class Segment:
    line: Line
    start_percent: float
    percent: float


@dataclass(frozen=True)
class Bar:
    segments: Sequence[Segment]
    title: str = ""
    is_limit: bool = False


def segments(lines: Sequence[Line]) -> list[Segment]:
    result, start, total = [], 0, sum(one.size_bytes for one in lines)
    for one in lines:
        if one.size_bytes:
            result.append(Segment(one, round(100 * start / total, 2), round(100 * one.size_bytes / total, 2)))
            start += one.size_bytes
    return result


def rank_bars(ranks: Sequence[RankOut], limiting: int | None) -> list[Bar]:
    return [
        Bar(
            segments([line(one.name.partition(":")[0], one.gib * GIB, one.basis, one.label) for one in rank.lines]),
            ": ".join(filter(None, (label, rank.gpu or "a card out of sight"))),
            is_limit,
        )
        for label, rank, is_limit in alike_together(ranks, limiting)
    ]


def by_holder(gpu: schema.Gpu, engine_names: Mapping[str, str]) -> list[Line]:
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
    if (remainder := used - held.total()) >= _SMALLEST_REMAINDER or not parts:
        parts.append(("unattributed", LABELS["unattributed"], remainder))

    reserved = min(gpu.memory_reserved_bytes or 0, total)
    lines, start = [line("driver-reserved", reserved, Basis.MEASURED)], reserved
    # Processes and totals are read a moment apart, so the parts are cut to what the card says is in use.
    for kind, label, wanted in parts:
        lines.append(line(kind, min(wanted, min(reserved + used, total) - start), Basis.MEASURED, label))
        start += lines[-1].size_bytes
    return [*lines, line("unused", total - start, Basis.MEASURED)]
