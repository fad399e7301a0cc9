"""The figures at the top of the overview. Each is None while it is unknown."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from itertools import dropwhile

from endpoints.snapshot import EndpointView
from gpulse.capacity.figures.trends import STEP, Trends, Values, is_serving


@dataclass(frozen=True)
class Figure:
    value: float | None
    history: Values

    @cached_property
    def trend(self) -> Values:
        """Return the values from the first known one on, since stored history does not give every figure."""
        values = list(dropwhile(lambda value: value is None, self.history))
        return values * 2 if len(values) == 1 else values  # a sparkline needs two ends

    @property
    def span(self) -> timedelta:
        return STEP * min(len(self.trend), len(self.history))

    @classmethod
    def latest_of(cls, trend: Values) -> "Figure":
        return cls(trend[-1] if trend else None, trend)


def headline_figures(trends: Trends, endpoints: Sequence[EndpointView]) -> dict[str, object]:
    """Return the figures of these endpoints, and those of the whole fleet's GPUs."""
    ids, latest = frozenset(view.row.pk for view in endpoints), trends.latest
    known = [serving for view in endpoints if (serving := is_serving(view)) is not None]
    points = latest.endpoints if latest else {}
    budgets = [
        (left, view.row.name)
        for view in endpoints
        if (point := points.get(view.row.pk)) and (left := point.budget_left_percent) is not None
    ]
    return {
        "endpoint_count": len(endpoints),
        "serving": Figure(sum(known) if known else None, trends.of_endpoints("serving", ids)),
        "not_serving_count": known.count(False),
        "unknown_count": len(endpoints) - len(known),
        "requests": Figure.latest_of(trends.of_endpoints("requests", ids)),
        "tokens": Figure.latest_of(trends.of_endpoints("tokens", ids)),
        "budget": Figure.latest_of(trends.of_endpoints("budget_left_percent", ids, min)),
        "lowest_budget_name": min(budgets)[1] if budgets else None,
        "has_objectives": any(view.row.settings.get("objectives") for view in endpoints),
        "gpus": latest.gpus if latest else None,
        "in_use": Figure.latest_of(trends.of_gpus("in_use")),
        "idle_cost": Figure.latest_of(trends.of_gpus("idle_per_hour")),
    }
