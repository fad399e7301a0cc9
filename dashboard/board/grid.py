"""The GPU grid. Beyond a few dozen GPUs it is one line of text a node, which static/grid.js draws."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from urllib.parse import quote

from dashboard.board.standing import GpuStanding, Health, NodeStanding
from dashboard.presenter import Presenter, Tile

MOST_TILES = 48
MOST_CELLS, MOST_NAMED_NODES = 1024, 150
# A colouring -> its unit, and where each shade after the first begins.
_SCALES = {
    "memory": ("%", (20, 40, 60, 80)),
    "utilization": ("%", (20, 40, 60, 80)),
    "temperature": ("°C", (45, 60, 75, 85)),
}


@dataclass(frozen=True)
class Grid:
    fleet: Presenter
    nodes: Sequence[NodeStanding]
    colour: str

    @cached_property
    def density(self) -> str:
        places = sum(len(node.gpus) or 1 for node in self.nodes)
        if places <= MOST_TILES:
            return "tiles"
        return "cells" if places <= MOST_CELLS and len(self.nodes) <= MOST_NAMED_NODES else "map"

    @property
    def simulated_count(self) -> int:
        return sum(len(one.gpus) for one in self.nodes if one.node.report and one.node.report.simulated)

    @property
    def unit(self) -> str:
        return _SCALES[self.colour][0] if self.colour in _SCALES else ""

    @property
    def legend(self) -> list[tuple[str, str]]:
        """Each mark, and what it means."""
        if self.colour not in _SCALES:
            return [(health[0], health.value) for health in Health]
        unit, steps = _SCALES[self.colour]
        words = [f"under {steps[0]}", *(f"{low} to {high}" for low, high in pairwise(steps))]
        shades = [*(f"{some}{unit}" for some in words), f"{steps[-1]}{unit} or more"]
        return [*((str(shade), some) for shade, some in enumerate(shades)), ("u", "unknown")]

    @property
    def tiles(self) -> list[tuple[NodeStanding, list[tuple[Tile, str]]]]:
        return [(node, [(self._tile(one), self._paint(one)[0]) for one in node.gpus]) for node in self.nodes]

    @property
    def lines(self) -> str:
        """For each node: its name, its health, a mark for each GPU, their figures, and their numbers if unusual."""
        return "|".join(self._line(node) for node in self.nodes)

    def _line(self, node: NodeStanding) -> str:
        painted, numbers = [self._paint(one) for one in node.gpus], [one.gpu.index for one in node.gpus]
        fields = (
            quote(node.node.name, safe=""),
            node.health[0],
            "".join(mark for mark, _ in painted),
            ",".join(figure for _, figure in painted) if self.unit else "",
            "" if numbers == list(range(len(numbers))) else ",".join("?" if n is None else str(n) for n in numbers),
        )
        return " ".join(fields).rstrip()

    def _paint(self, one: GpuStanding) -> tuple[str, str]:
        """A health's first letter or a shade's number, and the figure behind it."""
        if self.colour not in _SCALES:
            return one.health[0], ""
        if (figure := one.figure(self.colour)) is None:
            return "u", ""
        return str(bisect_right(_SCALES[self.colour][1], round(figure))), str(round(figure))

    def _tile(self, one: GpuStanding) -> Tile:
        tile = self.fleet.tile(one.gpu)
        return replace(tile, incident=one.incident) if one.incident else tile
