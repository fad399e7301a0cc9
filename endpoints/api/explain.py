"""The API route that explains why an endpoint was slow."""

from datetime import datetime, timedelta

from django.http import HttpRequest
from django.utils import timezone
from ninja import Query, Router
from ninja.errors import HttpError
from pydantic import Field

from endpoints.latency.explain.load import explain_span
from endpoints.snapshot_loader import load_snapshot, retired_view
from gpulse.common.durations import Duration
from gpulse.common.errors import InputError
from gpulse.common.names import TextLine
from gpulse.core.timeseries.query import TimeRange
from gpulse.protocol.explanation import Explanation

router = Router(tags=["endpoints"])
_MAX_SPAN = timedelta(days=366)


class ExplainQuery(TimeRange):
    endpoint: TextLine
    range: Duration = Field(timedelta(minutes=15), ge=timedelta(seconds=1))


def explanation_for(query: ExplainQuery, now: datetime) -> Explanation | None:
    """Return the explanation, or None if there is no such endpoint. Raises InputError for an impossible span."""
    start, end = query.past_span(now)
    if end - start > _MAX_SPAN:
        raise InputError(f"the span must be at most {_MAX_SPAN.days} days long")
    endpoint = next((view for view in load_snapshot(now).endpoints if view.row.name == query.endpoint), None)
    endpoint = endpoint or retired_view(query.endpoint)
    return explain_span(endpoint, start, end, now) if endpoint else None


@router.get("/explain", response=Explanation, url_name="explain")
def explain(request: HttpRequest, query: Query[ExplainQuery]) -> Explanation:
    """Rank the causes of an endpoint's slowness in a span. There are none if it was no slower than the time before."""
    if (explanation := explanation_for(query, timezone.now())) is None:
        raise HttpError(404, f"there is no endpoint {query.endpoint}")
    return explanation
