"""The API routes that list incidents, acknowledge them, and give their timelines, charts and post-mortems."""

from typing import Literal

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.utils import timezone
from ninja import Query, Router, Status

from gpulse.alerts.incidents import acknowledgements
from gpulse.alerts.incidents.charts import copy_of, zoomed_copy
from gpulse.alerts.incidents.payload import IncidentOut
from gpulse.alerts.incidents.postmortem import postmortem
from gpulse.alerts.incidents.subjects import about
from gpulse.alerts.incidents.timeline import TimelineEntryOut, timeline_of
from gpulse.alerts.models import Incident, Severity
from gpulse.common.names import TextLine
from gpulse.core.api.label_filter import LabelQuery
from gpulse.core.api.pagination import Page, Pagination
from gpulse.core.api.record_csv import fields_of, records_csv
from gpulse.core.middleware.auth_middleware import require
from gpulse.core.models import Role
from gpulse.core.timeseries.query import LabelledHistory, TimeRange
from gpulse.core.timeseries.selection import LineFilter, history_route

router = Router(tags=["alerts"])


class IncidentFilter(LabelQuery):
    state: Literal["open", "resolved"] | None = None
    rule: TextLine | None = None
    endpoint: TextLine | None = None
    node: TextLine | None = None
    min_severity: Literal["info", "warning", "critical"] | None = None

    @property
    def subject(self) -> dict[str, str]:
        return self.model_dump(include={"rule", "endpoint", "node"}, exclude_none=True)

    def incidents(self) -> QuerySet[Incident]:
        rows = Incident.objects.filter(about(self.endpoint, self.node)).defer("charts")
        if self.rule is not None:
            rows = rows.filter(rule=self.rule)
        if self.label:  # filtered in Python, since SQLite and PostgreSQL read unusual JSON keys differently
            rows = rows.filter(pk__in=[pk for pk, labels in rows.values_list("pk", "labels") if self.fits(labels)])
        if self.min_severity:
            rows = rows.filter(severity__in=Severity.values[Severity(self.min_severity).rank :])
        return rows if self.state is None else rows.filter(resolved_at__isnull=self.state == "open")


@router.get("/incidents", response=Page[IncidentOut])
def list_incidents(request: HttpRequest, window: Query[Pagination], wanted: Query[IncidentFilter]) -> Page[IncidentOut]:
    return window.paginate_rows(wanted.incidents(), IncidentOut.model_validate)


@router.get("/incidents.csv", url_name="incidents-csv")
def incidents_as_csv(request: HttpRequest, wanted: Query[IncidentFilter]) -> HttpResponse:
    fields = fields_of(IncidentOut, without=("log_lines",))
    return records_csv("incidents", fields, map(IncidentOut.model_validate, wanted.incidents().iterator()))


@router.get("/incidents/{int:id}", response=IncidentOut)
def get_incident(request: HttpRequest, id: int) -> IncidentOut:
    return IncidentOut.model_validate(get_object_or_404(Incident, pk=id))


@router.get("/incidents/{int:id}/timeline", response=Page[TimelineEntryOut])
def get_timeline(request: HttpRequest, id: int, window: Query[Pagination]) -> Page[TimelineEntryOut]:
    return window.of(timeline_of(get_object_or_404(Incident, pk=id)), lambda entry: entry)


@history_route(router, "/incidents/{int:id}/history", "incident-history")
def get_history(request: HttpRequest, id: int, query: Query[TimeRange], choice: Query[LineFilter]) -> LabelledHistory:
    """Return the history that the incident keeps. With `range`, `start` or `end`, return that span in more detail."""
    incident, now = get_object_or_404(Incident, pk=id), timezone.now()
    return choice.of(zoomed_copy(incident, *query.span(now), now) if query.model_fields_set else copy_of(incident))


@router.get("/incidents/{int:id}/postmortem", url_name="postmortem")
def get_postmortem(request: HttpRequest, id: int) -> HttpResponse:
    document = postmortem(get_object_or_404(Incident, pk=id), timezone.now())
    headers = {"Content-Disposition": f'attachment; filename="incident-{id}.md"'}
    return HttpResponse(document, content_type="text/markdown; charset=utf-8", headers=headers)


@router.post("/incidents/{int:id}/acknowledgement", response=IncidentOut)
def acknowledge(request: HttpRequest, id: int) -> IncidentOut:
    actor, incident = require(request, Role.OPERATOR).name, get_object_or_404(Incident, pk=id)
    acknowledgements.acknowledge(incident, actor, timezone.now())
    return IncidentOut.model_validate(incident)


@router.delete("/incidents/{int:id}/acknowledgement", response=IncidentOut)
def take_back(request: HttpRequest, id: int) -> IncidentOut:
    actor, incident = require(request, Role.OPERATOR).name, get_object_or_404(Incident, pk=id)
    acknowledgements.take_back(incident, actor, timezone.now())
    return IncidentOut.model_validate(incident)


@router.post("/incidents/{int:id}/notes", response={201: TimelineEntryOut})
def add_note(request: HttpRequest, id: int, note: acknowledgements.IncidentNote) -> Status[TimelineEntryOut]:
    actor, incident = require(request, Role.OPERATOR).name, get_object_or_404(Incident, pk=id)
    return Status(
        201, TimelineEntryOut.model_validate(acknowledgements.add_note(incident, note, actor, timezone.now()))
    )
