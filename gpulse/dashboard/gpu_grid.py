"""The overview's grid of GPUs.

Up to MAX_TILES GPUs are rendered as HTML tiles. A larger fleet is sent as one line of text for each node, which
static/grid.js draws.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from urllib.parse import quote

from fleet.models import Node
from gpulse.dashboard.health import GpuHealth, HealthLevel, NodeHealth
from gpulse.dashboard.presenter import GpuTile, Presenter

MAX_WIDE_TILES = 2
MAX_LARGE_TILES = 8
MAX_TILES = 48
MAX_CELLS = 1024
MAX_NAMED_NODES = 150
_MAX_FULL_SIZE_NODES = {"cells": 28, "map": 400}  # by density; more would not fit the first screen
# What the grid is coloured by -> its unit, and the value at which each shade after the first begins.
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
        """Return how each GPU is drawn: as a tile, a labelled cell, or a small mark on a map."""
        cell_count = sum(len(node.gpus) or 1 for node in self.nodes)
        if cell_count <= MAX_TILES:
            return "tiles"
        return "cells" if cell_count <= MAX_CELLS and len(self.nodes) <= MAX_NAMED_NODES else "map"

    @property
    def is_crowded(self) -> bool:
        return len(self.nodes) > _MAX_FULL_SIZE_NODES.get(self.density, MAX_TILES)

    @cached_property
    def has_wide_tiles(self) -> bool:
        """Return whether there are so few GPUs that each can take a whole row, and name its readings."""
        return sum(len(node.gpus) or 1 for node in self.nodes) <= MAX_WIDE_TILES

    @cached_property
    def has_large_tiles(self) -> bool:
        return sum(len(node.gpus) for node in self.nodes) <= MAX_LARGE_TILES

    @cached_property
    def simulated_count(self) -> int:
        return sum(len(node.gpus) for node in self.nodes if node.is_simulated)

    @cached_property
    def is_partly_simulated(self) -> bool:
        return len({node.is_simulated for node in self.nodes}) > 1

    @property
    def unit(self) -> str:
        return _SCALES[self.colour][0] if self.colour in _SCALES else ""

    @property
    def legend(self) -> list[tuple[str, str]]:
        """Return each mark with its meaning."""
        if self.colour not in _SCALES:
            return [(level[0], level.value) for level in HealthLevel]
        unit, steps = _SCALES[self.colour]
        words = [f"under {steps[0]}", *(f"{low} to {high}" for low, high in pairwise(steps))]
        shades = [*(f"{text}{unit}" for text in words), f"{steps[-1]}{unit} or more"]
        return [*((str(shade), text) for shade, text in enumerate(shades)), ("u", "unknown")]

    @property
    def tiles(self) -> list[tuple[NodeHealth, Node, list[tuple[GpuTile, str]]]]:
        """Return each node's health, its row, and a tile and a mark for each of its GPUs."""
        pairs = [(health, self.fleet.nodes[health.name]) for health in self.nodes]
        return [(health, node, self._tiles_of(health, node)) for health, node in pairs]

    @property
    def lines(self) -> str:
        """Return the text that static/grid.js draws: a line for each node, joined by `|`.

        A line holds the node's name, its health, a mark for each GPU, the GPUs' values, and the GPUs' indexes unless
        they are 0, 1, 2 and so on.
        """
        return "|".join([node.grid_lines.get(self.colour) or self._line(node) for node in self.nodes])

    def _line(self, node: NodeHealth) -> str:
        marked, indexes = [self._mark_and_value(gpu) for gpu in node.gpus], [gpu.gpu_index for gpu in node.gpus]
        fields = (
            quote(node.name, safe=""),
            node.level[0],
            "".join(mark for mark, _ in marked),
            ",".join(value for _, value in marked) if self.unit else "",
            ""
            if indexes == list(range(len(indexes)))
            else ",".join("?" if index is None else str(index) for index in indexes),
        )
        return node.grid_lines.setdefault(self.colour, " ".join(fields).rstrip())

    def _mark_and_value(self, gpu: GpuHealth) -> tuple[str, str]:
        """Return the GPU's mark (its health's first letter, or a shade's number) and the value behind the shade."""
        if self.colour not in _SCALES:
            return gpu.level[0], ""
        if (value := getattr(gpu, self.colour)) is None:
            return "u", ""
        return str(bisect_right(_SCALES[self.colour][1], round(value))), str(round(value))

    def _tiles_of(self, health: NodeHealth, node: Node) -> list[tuple[GpuTile, str]]:
        marks, tiles = {gpu.uuid: self._mark_and_value(gpu)[0] for gpu in health.gpus}, []
        for tile in map(self.fleet.tile, node.known_gpus):
            incident = self.fleet.health.incidents_by_gpu.get(tile.gpu.uuid)
            tiles.append((replace(tile, incident=incident) if incident else tile, marks.get(tile.gpu.uuid, "u")))
        return tiles
