"""Serves history through the API: filters its lines by metric and subject, and writes it as JSON or CSV."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import wraps
from typing import ParamSpec, TypeVar, get_type_hints

from django.http import HttpResponse
from ninja import Router
from pydantic import BaseModel, Field

from gpulse.common.errors import InputError
from gpulse.common.names import TextLine
from gpulse.core.api.csv_response import Cell, csv_response
from gpulse.core.timeseries.query import History

_MAX_NAMES_IN_ERROR = 60
P = ParamSpec("P")
H = TypeVar("H", bound=History)


class LineFilter(BaseModel):
    metric: list[TextLine] = Field([], description="Only these, such as `utilization_percent`. Repeatable")
    subject: list[TextLine] = Field([], description="Only these GPUs or replicas, as the lines name them. Repeatable")

    def of(self, history: H) -> H:
        """Return the history with only the chosen lines. Raise InputError for a metric or subject that it lacks."""
        lines = history.lines
        for field, wanted in (("metric", self.metric), ("subject", self.subject)):
            known = list(dict.fromkeys(getattr(line, field) for line in history.lines))
            if known and (unknown := [name for name in wanted if name not in known]):
                raise InputError(
                    f"there is no {field} {unknown[0]}; known here: {', '.join(known[:_MAX_NAMES_IN_ERROR])}"
                )
            lines = [line for line in lines if not wanted or getattr(line, field) in wanted]
        return history.model_copy(update={"lines": lines})


def history_route(router: Router, path: str, url_name: str) -> Callable[[Callable[P, History]], Callable[P, History]]:
    """Register a GET route that returns a History, serializing it several times as fast as `router.get` does.

    The decorated function is returned unchanged, so other code can still call it.
    """

    def add(read: Callable[P, History]) -> Callable[P, History]:
        @router.get(path, response=get_type_hints(read)["return"], url_name=url_name, tags=["history"])
        @wraps(read)
        def respond(*args: P.args, **kwargs: P.kwargs) -> HttpResponse:
            return HttpResponse(read(*args, **kwargs).model_dump_json(), content_type="application/json; charset=utf-8")

        return read

    return add


def history_csv(name: str, history: History) -> HttpResponse:
    """Export a history with a row per time and subject, and a column per metric. Gaps have no row."""
    metrics = list(dict.fromkeys(line.metric for line in history.lines))
    return csv_response(name, ["at", "subject", *metrics], _rows(history, metrics))


def _rows(history: History, metrics: list[str]) -> Iterator[list[Cell]]:
    points: dict[tuple[int, str], dict[str, float]] = {}
    for line in history.lines:
        for at_ms, value in zip(line.times_ms, line.values, strict=True):
            if value is not None:
                points.setdefault((at_ms, line.subject), {})[line.metric] = value
    for (at_ms, subject), values in sorted(points.items()):
        yield [datetime.fromtimestamp(at_ms / 1000, UTC), subject, *map(values.get, metrics)]
