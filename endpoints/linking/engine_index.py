"""An index of the running engines, so that linking one replica does not scan the whole fleet."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property

from fleet.models import Engine


class EngineIndex:
    """Finds candidate engines by key or by start time. The caller must still check each candidate."""

    def __init__(self, running: list[Engine]) -> None:
        self._running = running

    @cached_property
    def _by_key(self) -> dict[Hashable, list[int]]:
        positions: dict[Hashable, list[int]] = defaultdict(list)
        for position, engine in enumerate(self._running):
            for key in set(_index_keys(engine)):
                positions[key].append(position)
        return positions

    @cached_property
    def _starts(self) -> list[tuple[float, int]]:
        return sorted((engine.details.started_at, position) for position, engine in enumerate(self._running))

    def find(self, keys: Iterable[str | None]) -> list[Engine]:
        """Return the engines with any of these keys: a node's name, address or boot id, a host, or a container id."""
        return self._at(position for key in keys if key for position in self._by_key.get(key, ()))

    def started_around(self, timestamp: float, seconds: float) -> list[Engine]:
        first = bisect_left(self._starts, (timestamp - seconds - 1, 0))
        return self._at(
            position for _, position in self._starts[first : bisect_right(self._starts, (timestamp + seconds + 1, 0))]
        )

    def _at(self, positions: Iterable[int]) -> list[Engine]:
        return [self._running[position] for position in sorted(set(positions))]


def _index_keys(engine: Engine) -> Iterator[str | None]:
    node = engine.node
    yield from (node.name, node.name.lower(), (engine.details.container_id or "")[:12])
    yield from (route.host for route in engine.details.routes)
    if host := node.report.host if node.report else None:
        yield from ((host.hostname or "").lower(), host.boot_id, *host.addresses)
