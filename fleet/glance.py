"""The few readings that the overview needs of every node. They take a third of the time of a whole report to parse."""

import zlib
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from agent.report import Name
from fleet.models import Node


@dataclass(slots=True)
class GpuGlance:
    uuid: str
    status: str = "ok"
    memory_total_bytes: int | None = None
    memory_used_bytes: int | None = None
    memory_free_bytes: int | None = None
    utilization_percent: float | None = None
    temperature_celsius: float | None = None


@dataclass(slots=True)
class DriverGlance:
    version: Name | None = None


@dataclass(slots=True)
class Glance:
    """Each field is named, and defaults, as in `agent.report.Report`, by which the text has already been checked."""

    driver: DriverGlance
    simulated: bool = False
    labels: dict[Name, Name] = field(default_factory=dict)
    paused_until: float | None = None
    gpus: list[GpuGlance] = field(default_factory=list)


_GLANCE = TypeAdapter(Glance)


def glance_at(node: Node) -> Glance | None:
    """None until its first report. Unlike `node.report` it is not kept."""
    return _GLANCE.validate_json(zlib.decompress(node.packed_report)) if node.packed_report else None
