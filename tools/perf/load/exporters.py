"""The same simulated nodes as Prometheus targets: a series for every number, flag and state that a report carries."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tools.perf.load.nodes import Node, Server
from tools.perf.load.serving import Request, answer, listen
from tools.perf.load.subprocess_runner import Loop

# What says which thing a value belongs to, and is no value itself.
_LABELS = {
    "gpus": "uuid",
    "nvlinks": "index",
    "processes": "pid",
    "disks": "path",
    "infiniband": "name",
    "engines": "id",
}
_NOT_VALUES = {"version", "index", "pid", "sequence", "taken_at", "interval_seconds", "simulated", "launch_facts"}
# A rule cannot read a word, so each state is 1 when it is the healthy one.
_HEALTHY = {"status": "ok", "fabric_state": "ready", "state": "ACTIVE"}


def series_of(record: Mapping[str, Any], prefix: str = "node", labels: Sequence[str] = ()) -> Iterator[tuple[str, Any]]:
    """Return the series of a node's report template. A changing value is the placeholder `%(name)s`."""
    braces = f"{{{','.join(labels)}}}" if labels else ""
    for field, value in record.items():
        name = f"{prefix}_{field}"
        if field in _NOT_VALUES:
            continue
        if field in _LABELS:
            for item in value:
                yield from series_of(item, name, [*labels, f'{field}="{item[_LABELS[field]]}"'])
        elif field in ("host", "driver"):
            yield from series_of(value, name)
        elif field in _HEALTHY:
            yield f"{name}_ok{braces}", int(value == _HEALTHY[field])
        elif field == "throttle_reasons":
            yield f"{prefix}_power_capped{braces}", value.replace("why", "capped")
            yield f"{prefix}_throttled{braces}", 0
        elif isinstance(value, int | float) or (isinstance(value, str) and value.startswith("%(")):
            yield f"{name}{braces}", int(value) if isinstance(value, bool) else value


class _Exporter:
    def __init__(self, node: Node, scrapes: list[float]) -> None:
        self._node, self._scrapes = node, scrapes
        self._template = "".join(f"{series} {value}\n" for series, value in sorted(series_of(node.form(as_sent=False))))

    def handle(self, request: Request) -> None:
        self._scrapes.append(now := time.time())
        request.respond(answer((self._template % self._node.read(now)).encode(), b"text/plain; version=0.0.4"))


class Exporters:
    """A Prometheus target for each simulated node, to be run in their own process."""

    def __init__(self, servers: Sequence[Server | None]) -> None:
        self._scrapes: list[float] = []
        exporters, loop = [_Exporter(Node(*numbered), self._scrapes) for numbered in enumerate(servers)], Loop()
        self._ports = [loop.run(listen(exporter.handle)) for exporter in exporters]

    def ports(self) -> list[int]:
        return self._ports

    def scrapes_between(self, start: float, end: float) -> int:
        return sum(start <= at < end for at in self._scrapes)
