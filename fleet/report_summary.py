"""The few readings that are wanted of every node at once. They parse several times faster than a whole report."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from fleet.models import Gpu, Node
from gpulse.protocol.report import Name


@dataclass(slots=True)
class GpuGlance:
    uuid: str
    status: str = "ok"
    memory_total_bytes: int | None = None
    memory_reserved_bytes: int | None = None
    memory_used_bytes: int | None = None
    memory_free_bytes: int | None = None
    utilization_percent: float | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None


@dataclass(slots=True)
class DriverGlance:
    version: Name | None = None


@dataclass(slots=True)
class Glance:
    """Each field is named, and defaults, as in `gpulse.protocol.report.Report`, by which the text has already been checked."""

    driver: DriverGlance
    simulated: bool = False
    labels: dict[Name, Name] = field(default_factory=dict)
    paused_until: float | None = None
    gpus: list[GpuGlance] = field(default_factory=list)

    @property
    def readings(self) -> dict[str, GpuGlance]:
        """Of the cards that the driver lists, by UUID."""
        return {one.uuid: one for one in self.gpus if one.status != "missing"}


_GLANCE = TypeAdapter(Glance)


def glance_at(node: Node) -> Glance | None:
    """None until its first report. Unlike `node.report` it is not kept."""
    return _GLANCE.validate_json(json_of(node)) if node.packed_report else None


def json_of(node: Node) -> bytes:
    return zlib.decompress(node.packed_report) if node.packed_report else b""


def rows_of_cards(node: Node) -> Sequence[Gpu]:
    """Only to read their own columns. `node.cards` would copy each, to tie it to the node."""
    return node.cards if node.card_rows is None else node.card_rows


def read_cards(node: Node) -> list[tuple[Gpu, GpuGlance | None]]:
    readings = glance.readings if (glance := glance_at(node)) else {}
    return [(gpu, readings.get(gpu.uuid)) for gpu in rows_of_cards(node)]
