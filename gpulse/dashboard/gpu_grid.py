"""The GPU grid. Beyond a few dozen GPUs it is one line of text a node, which static/grid.js draws."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from urllib.parse import quote

from fleet.models import Node
from gpulse.dashboard.health import GpuHealth, HealthLevel, NodeHealth
from gpulse.dashboard.presenter import GpuTile, Presenter

MAX_TILES = 48
MAX_CELLS, MAX_NAMED_NODES = 1024, 150
# A colouring -> its unit, and where each shade after the first begins.
_SCALES = {
    "memory": ("%", (20, 40, 60, 80)),
    "utilization": ("%", (20, 40, 60, 80)),
    "temperature": ("°C", (45, 60, 75, 85)),
}


@dataclass(frozen=True)
class GpuGrid:
    fleet: Presenter
    nodes: Sequence[NodeHealth]
    colour: str

    @cached_property
    def density(self) -> str:
        places = sum(len(node.gpus) or 1 for node in self.nodes)
        if places <= MAX_TILES:
            return "tiles"
        return "cells" if places <= MAX_CELLS and len(self.nodes) <= MAX_NAMED_NODES else "map"

    @property
    def simulated_count(self) -> int:
        return sum(len(one.gpus) for one in self.nodes if one.is_simulated)

    @property
    def unit(self) -> str:
        return _SCALES[self.colour][0] if self.colour in _SCALES else ""

    @property
    def legend(self) -> list[tuple[str, str]]:
        """Each mark, and what it means."""
        if self.colour not in _SCALES:
            return [(health[0], health.value) for health in HealthLevel]
        unit, steps = _SCALES[self.colour]
        words = [f"under {steps[0]}", *(f"{low} to {high}" for low, high in pairwise(steps))]
        shades = [*(f"{some}{unit}" for some in words), f"{steps[-1]}{unit} or more"]
        return [*((str(shade), some) for shade, some in enumerate(shades)), ("u", "unknown")]

    @property
    def tiles(self) -> list[tuple[NodeHealth, Node, list[tuple[GpuTile, str]]]]:
        pairs = [(one, self.fleet.nodes[one.name]) for one in self.nodes]
        return [(one, node, self._tiles_of(one, node)) for one, node in pairs]

    @property
    def lines(self) -> str:
        """For each node: its name, its health, a mark for each GPU, their figures, and their numbers if unusual."""
        return "|".join([node.lines.get(self.colour) or self._line(node) for node in self.nodes])

    def _line(self, node: NodeHealth) -> str:
        painted, numbers = [self._paint(one) for one in node.gpus], [one.number for one in node.gpus]
        fields = (
            quote(node.name, safe=""),
            node.health[0],
            "".join(mark for mark, _ in painted),
            ",".join(figure for _, figure in painted) if self.unit else "",
            "" if numbers == list(range(len(numbers))) else ",".join("?" if n is None else str(n) for n in numbers),
        )
        return node.lines.setdefault(self.colour, " ".join(fields).rstrip())

    def _paint(self, one: GpuHealth) -> tuple[str, str]:
        """A health's first letter or a shade's number, and the figure behind it."""
        if self.colour not in _SCALES:
            return one.health[0], ""
        if (figure := getattr(one, self.colour)) is None:
            return "u", ""
        return str(bisect_right(_SCALES[self.colour][1], round(figure))), str(round(figure))

    def _tiles_of(self, standing: NodeHealth, node: Node) -> list[tuple[GpuTile, str]]:
        marks, found = {one.uuid: self._paint(one)[0] for one in standing.gpus}, []
        for tile in map(self.fleet.tile, node.known_gpus):
            incident = self.fleet.standings.incidents_by_gpu.get(tile.gpu.uuid)
            found.append((replace(tile, incident=incident) if incident else tile, marks.get(tile.gpu.uuid, "u")))
        return found
