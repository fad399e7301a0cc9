"""The last half hour of the overview's figures, for its sparklines.

The points are a ring of stored rows, so a write is one point and nothing has to expire. Each process parses a point
once.
"""

from collections.abc import Callable, Collection, Iterable
from datetime import datetime, timedelta
from itertools import zip_longest
from typing import Literal, NamedTuple

from pydantic import BaseModel

from endpoints.latency.served import ServedTraffic
from endpoints.models import State
from endpoints.snapshot import EndpointView
from endpoints.state.status import AVAILABLE_STATES
from gpulse.capacity import precomputed
from gpulse.capacity.models import PrecomputedResult

STEP = timedelta(seconds=30)
POINTS = 60
IDLE_STEPS = 20  # an idle fleet's unchanged point is stored again only after this many steps
_LATE_STEPS = 2  # a point also stands for the steps after it, in which the job may not have run yet
_KEYS = [f"{precomputed.FIGURE_PREFIX}trend-{slot}" for slot in range(POINTS + IDLE_STEPS + _LATE_STEPS)]
_HASHES = dict.fromkeys(_KEYS, precomputed.hash_inputs())
_MAX_CACHED_TOTALS = 200

Values = list[float | None]
EndpointField = Literal["serving", "requests", "tokens", "ttft_p95_ms", "budget_left_percent"]


class EndpointPoint(NamedTuple):
    serving: int | None
    requests: float | None  # per second
    tokens: float | None  # generated per second
    ttft_p95_ms: float | None
    budget_left_percent: float | None  # of its worst objective


class GpuPoint(BaseModel):
    in_use: float
    idle: float
    idle_unpriced: float
    idle_per_hour: float | None
    currency: str
    known: float = 0  # the GPUs whose use is known


class TrendPoint(BaseModel):
    endpoints: dict[int, EndpointPoint]  # by id
    gpus: GpuPoint | None
    is_warming_up: bool = False  # the server had just started, and may not have heard from the whole fleet
    is_from_history: bool = False

    @property
    def is_idle(self) -> bool:
        return not any(endpoint.requests or endpoint.tokens for endpoint in self.endpoints.values())


class Trends:
    """Evenly spaced points up to now, the oldest first. A point is None where none was recorded."""

    def __init__(self, points: list[TrendPoint | None]) -> None:
        self.points = points
        self._totals: dict[object, Values] = {}

    @property
    def latest(self) -> TrendPoint | None:
        return self.points[-1] if self.points else None

    def of_gpus(self, field: Literal["in_use", "idle_per_hour"]) -> Values:
        totals = [getattr(point.gpus, field) if point and point.gpus else None for point in self.points]
        return self._without_partial(totals, lambda point: point.gpus.known if point.gpus else 0)

    def of_endpoint(self, field: EndpointField, pk: int) -> Values:
        index = EndpointPoint._fields.index(field)
        return [found[index] if point and (found := point.endpoints.get(pk)) else None for point in self.points]

    def of_endpoints(
        self, field: EndpointField, ids: frozenset[int], combine: Callable[[Iterable[float]], float] = sum
    ) -> Values:
        """Combine the known values of these endpoints at each point. Do not change the result."""
        key, index = (field, ids, combine), EndpointPoint._fields.index(field)
        if (totals := self._totals.get(key)) is None:
            if len(self._totals) >= _MAX_CACHED_TOTALS:
                self._totals.clear()
            known = (_known_values(point, index, ids) if point else [] for point in self.points)
            totals = [combine(values) if values else None for values in known]
            totals = self._totals[key] = self._without_partial(totals, lambda point: _count_known(point, index, ids))
        return totals

    def _without_partial(self, totals: Values, coverage: Callable[[TrendPoint], float]) -> Values:
        """Blank the totals of a warm-up that cover less of the fleet than its last point does.

        Such totals count what has not been heard from as zero, and would draw a rise that never happened.
        """
        full: float | None = None
        for index, point in reversed(list(enumerate(self.points))):
            if point is None or not point.is_warming_up:
                full = None
            elif full is None:
                full = coverage(point)
            elif coverage(point) < full:
                totals[index] = None
        return totals


def _count_known(point: TrendPoint, index: int, ids: Collection[int]) -> int:
    """Count the endpoints that have a value, or lack one because they are not serving."""
    return sum(pk in ids and (found[index] is not None or found.serving == 0) for pk, found in point.endpoints.items())


def _known_values(point: TrendPoint, index: int, ids: Collection[int]) -> list[float]:
    return [value for pk, values in point.endpoints.items() if pk in ids and (value := values[index]) is not None]


def is_serving(view: EndpointView) -> bool | None:
    """Return whether a request to the endpoint would be served, or None if that is not known."""
    return None if view.row.state == State.UNKNOWN else view.row.state in AVAILABLE_STATES


def total_rate(served: Iterable[ServedTraffic], counter: str) -> float | None:
    """Return the sum of the replicas' rates, or None if none is known."""
    rates = [rate for traffic in served if (rate := traffic.rate(counter)) is not None]
    return round(sum(rates), 3) if rates else None


def step_of(at: datetime) -> int:
    return int(at.timestamp() // STEP.total_seconds())


def save_point(point: TrendPoint, now: datetime) -> None:
    key = _KEYS[step_of(now) % len(_KEYS)]
    precomputed.save([PrecomputedResult(key, _HASHES[key], now, point.model_dump_json().encode())])


def stored_points(now: datetime) -> dict[datetime, TrendPoint]:
    """Return the points by their times, the oldest first. Threads share them, and must not change them."""
    global _parsed
    rows, parsed = precomputed.load(_HASHES, now, with_data=False), dict(_parsed)
    unread = {key: _HASHES[key] for key, row in rows.items() if row.computed_at not in parsed}
    for row in precomputed.load(unread, now).values() if unread else ():
        parsed[row.computed_at] = TrendPoint.model_validate_json(bytes(row.data))
    _parsed = points = {at: parsed[at] for at in sorted(row.computed_at for row in rows.values()) if at in parsed}
    return points


def load_trends(now: datetime) -> Trends:
    """Return the last POINTS steps, without those before the first that was recorded."""
    global _last_trends
    stored, last_step = stored_points(now), step_of(now)
    version, cached = (last_step, *stored), _last_trends
    if cached[0] != version:
        by_step: dict[int, TrendPoint] = {}
        for (at, point), following in zip_longest(stored.items(), list(stored.values())[1:]):
            # The server stopped at an unknown time after its last point, so that point stands for no idle steps.
            was_last = following is not None and following.is_warming_up and not point.is_warming_up
            length = (IDLE_STEPS if point.is_idle and not was_last else 0) + 1 + _LATE_STEPS
            by_step |= dict.fromkeys(range(step_of(at), step_of(at) + length), point)
        steps = range(last_step - POINTS + 1, last_step + 1)
        first = next((step for step in steps if step in by_step), steps.stop)
        cached = _last_trends = version, Trends([by_step.get(step) for step in range(first, steps.stop)])
    return cached[1]


_parsed: dict[datetime, TrendPoint] = {}
_last_trends: tuple[object, Trends] = (None, Trends([]))
