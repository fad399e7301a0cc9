"""The API route that lists when a node's or an endpoint's incidents opened and resolved, for marks on its charts."""

from datetime import datetime

from django.db.models import Q
from django.http import HttpRequest
from django.utils import timezone
from ninja import Query, Router

from gpulse.alerts.incidents.subjects import about
from gpulse.alerts.models import Incident
from gpulse.core.api.pagination import Page, Pagination
from gpulse.core.timeseries.query import HistoryMark, TimeRange
from gpulse.core.timeseries.store import to_ms

router = Router(tags=["history"])
_MAX_INCIDENTS = 50


class MarkQuery(TimeRange):
    node: str | None = None
    endpoint: str | None = None


def incident_marks(subject: MarkQuery, now: datetime) -> list[HistoryMark]:
    """Return the marks of the newest incidents in the span, newest first."""
    start, end = subject.span(now)
    in_span = Q(opened_at__range=(start, end)) | Q(resolved_at__range=(start, end))
    found = Incident.objects.filter(in_span, about(subject.endpoint, subject.node))
    rows = found.order_by("-opened_at").values_list("opened_at", "resolved_at", "summary")[:_MAX_INCIDENTS]
    marks = [
        HistoryMark(at_ms=to_ms(at), kind=kind, text=f"{kind.capitalize()}: {summary}")
        for opened_at, resolved_at, summary in rows
        for kind, at in (("opened", opened_at), ("resolved", resolved_at))
        if at and start <= at <= end
    ]
    return sorted(marks, key=lambda mark: -mark.at_ms)


@router.get("/incident-marks", response=Page[HistoryMark], url_name="incident-marks")
def list_marks(request: HttpRequest, subject: Query[MarkQuery], window: Query[Pagination]) -> Page[HistoryMark]:
    return window.of(incident_marks(subject, timezone.now()), lambda mark: mark)
