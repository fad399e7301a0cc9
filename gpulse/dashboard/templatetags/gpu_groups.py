"""Groups identical GPUs, so that they share one memory breakdown."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from django import template

from endpoints.memory.breakdowns import EngineMemory
from gpulse.common.sizes import GIB
from gpulse.dashboard.memory_bar import MemoryBar
from gpulse.dashboard.presenter import GpuTile, ReplicaPanel
from gpulse.diagnosis.memory.breakdown_items import BreakdownItem
from gpulse.diagnosis.memory.estimate import FigureBasis
from gpulse.diagnosis.memory.results import SAME_SIZE_GIB

register = template.Library()
_OVERHEADS = ("cuda-context", "activation-peak", "non-torch", "cuda-graphs")


@dataclass
class GpuGroup:
    """GPUs of one model whose memory is used alike. `bars` and `memory` are those of the first."""

    bars: list[MemoryBar]
    memory: EngineMemory | None
    tiles: list[GpuTile] = field(default_factory=list)

    @property
    def utilization_range(self) -> list[float]:
        """Return the lowest and the highest GPU utilization in percent: one value if they agree, none if unknown."""
        readings = (tile.reading.utilization_percent for tile in self.tiles if tile.reading)
        known = [round(percent) for percent in readings if percent is not None]
        return sorted({min(known), max(known)}) if known else []


@register.filter
def group_identical_gpus(replicas: Sequence[ReplicaPanel]) -> list[GpuGroup]:
    held = {tile.gpu.pk: (tile, replica.memory) for replica in replicas for tile in replica.tiles}
    return _group(held.values())


@register.filter
def group_identical_tiles(tiles: Sequence[GpuTile]) -> list[GpuGroup]:
    return _group((tile, None) for tile in tiles)


def _group(held: Iterable[tuple[GpuTile, EngineMemory | None]]) -> list[GpuGroup]:
    groups: dict[object, list[GpuGroup]] = {}
    for tile, memory in held:
        bars = tile.bars
        labels = tuple((bar.title, *(segment.item.label for segment in bar.segments)) for bar in bars)
        candidates = groups.setdefault((tile.gpu.name, tile.fault, tile.is_live, labels), [])
        group = next((group for group in candidates if _have_same_sizes(group.bars, bars)), None)
        if group is None:
            candidates.append(group := GpuGroup(bars, memory))
        group.tiles.append(tile)
    return [group for candidates in groups.values() for group in candidates]


def _are_alike(first: BreakdownItem, second: BreakdownItem) -> bool:
    """Return whether two sizes agree. An engine may log only its first rank's overheads, and the rest are estimates."""
    if first.kind in _OVERHEADS and FigureBasis.ESTIMATED in (first.basis, second.basis):
        return True
    return abs(first.size_bytes - second.size_bytes) < SAME_SIZE_GIB * GIB


def _have_same_sizes(first: Sequence[MemoryBar], second: Sequence[MemoryBar]) -> bool:
    return all(
        _are_alike(mine.item, theirs.item)
        for my_bar, their_bar in zip(first, second, strict=True)
        for mine, theirs in zip(my_bar.segments, their_bar.segments, strict=True)
    )
