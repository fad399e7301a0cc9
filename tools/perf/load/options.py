"""The sizes and durations of a run. Each field is a flag, and its default is the size at which the targets are set."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


def _flag(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Options:
    nodes: int = _flag(
        1250,
        "of eight GPUs; embedded has a tenth of these, shared a fifth, large five times as many",
    )
    endpoints: int = _flag(500, "each is served by one of the nodes")
    browsers: int = _flag(50, "in full, hang and shared")
    warm_up: int = _flag(35, "seconds of the whole load before anything is measured; incidents open after 30")
    seconds: int | None = _flag(None, "how long to measure; by default 600 for full and large, else 30 to 300")
    requests: int = _flag(100, "timed loads of each page")
    disk_hours: int = _flag(24, "of simulated reports in disk")
    profile: Path | None = field(default=None, metadata={"help": "a folder that keeps the logs, and pids.json"})
