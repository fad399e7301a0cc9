"""The running engines by what a replica could know of them, so that linking one does not search the fleet."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from fleet.models import Engine


class EngineIndex:
    """It narrows the search and decides nothing: an answer may hold engines that do not fit."""

    def __init__(self, running: list[Engine]) -> None:
        self._running = running
        self._by_clue: dict[Hashable, list[int]] = defaultdict(list)
        for place, engine in enumerate(running):
            for clue in set(_index_keys(engine)):
                self._by_clue[clue].append(place)
        self._starts = sorted((engine.details.started_at, place) for place, engine in enumerate(running))

    def near(self, clues: Iterable[str | None]) -> list[Engine]:
        """Clues are a node's names, addresses and boot id, a route's host, and the start of a container's id."""
        return self._at(place for clue in clues if clue for place in self._by_clue.get(clue, ()))

    def started_around(self, moment: float, seconds: float) -> list[Engine]:
        first = bisect_left(self._starts, (moment - seconds - 1, 0))
        return self._at(
            place for _, place in self._starts[first : bisect_right(self._starts, (moment + seconds + 1, 0))]
        )

    def _at(self, places: Iterable[int]) -> list[Engine]:
        return [self._running[place] for place in sorted(set(places))]


def _index_keys(engine: Engine) -> Iterator[str | None]:
    node = engine.node
    yield from (node.name, node.name.lower(), (engine.details.container_id or "")[:12])
    yield from (route.host for route in engine.details.routes)
    if host := node.report.host if node.report else None:
        yield from ((host.hostname or "").lower(), host.boot_id, *host.addresses)
