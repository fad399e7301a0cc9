"""The API routes for changes, their verdicts and deploy markers."""

from datetime import datetime
from types import SimpleNamespace

from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from ninja import Query, Router, Status
from ninja.errors import HttpError

from endpoints.models import Change, Endpoint
from gpulse.common.names import TextLine
from gpulse.core.api.label_filter import LabelQuery
from gpulse.core.api.pagination import Page, Pagination
from gpulse.core.api.record_csv import fields_of, records_csv
from gpulse.core.db.row_locks import lock_against_deletion
from gpulse.core.middleware.audit_middleware import set_audit_detail
from gpulse.core.middleware.auth_middleware import require
from gpulse.core.models import Role
from gpulse.protocol.changes import ChangeDetail, ChangeOut, Figures, LoadChart, MarkerIn, RelatedChange

router = Router(tags=["endpoints"])
_MAX_DEPLOY_CHANGES = 50
_CSV_FIGURE_FIELDS = ("before", "after", "change_percent", "low_percent", "high_percent")


class ChangeFilter(LabelQuery):
    endpoint: TextLine | None = None

    def changes(self) -> QuerySet[Change]:
        own = ("at", "kind", "summary", "awaits_verdict")
        joined = ("endpoint__name", "deploy__is_final", "deploy__assessment_json")
        rows = Change.objects.select_related("endpoint", "deploy").only(*own, *joined)
        if self.label:
            endpoints = Endpoint.with_retired.values_list("pk", "settings")
            labels = {pk: settings.get("labels", {}) for pk, settings in endpoints}
            rows = rows.filter(endpoint__in=[pk for pk in labels if self.fits(labels[pk])])
        return rows.filter(endpoint__name=self.endpoint) if self.endpoint else rows


def describe_change(change: Change) -> ChangeOut:
    return ChangeOut(
        at=change.at,
        endpoint=change.endpoint.name,
        kind=change.kind,
        summary=change.summary,
        id=change.pk,
        is_final=change.is_final,
        **dict(change.assessment),
    )


def change_detail(change_id: int) -> ChangeDetail | None:
    if (change := Change.objects.select_related("endpoint", "deploy").filter(pk=change_id).first()) is None:
        return None
    deploy = change.deploy
    related = deploy.changes.order_by("at", "pk")[:_MAX_DEPLOY_CHANGES] if deploy else [change]
    return ChangeDetail(
        **dict(describe_change(change)),
        deploy=[RelatedChange(id=row.pk, at=row.at, kind=row.kind, summary=row.summary) for row in related],
        chart=LoadChart.model_validate_json(deploy.chart_json) if deploy else LoadChart(),
    )


@transaction.atomic
def add_marker(marker: MarkerIn, now: datetime) -> Change | None:
    """Store a deploy marker. Return None if there is no such endpoint."""
    named = Endpoint.objects.filter(name=marker.endpoint)
    if not lock_against_deletion(named):
        return None
    return Change.objects.create(endpoint=named.get(), at=now, kind="deploy", summary=marker.summary)


def _figure_columns(figures: Figures) -> dict[str, float | None]:
    return {
        f"{name}_{field}": getattr(figure, field)
        for name, figure in figures.by_name().items()
        for field in _CSV_FIGURE_FIELDS
    }


@router.get("/changes", response=Page[ChangeOut])
def list_changes(request: HttpRequest, window: Query[Pagination], wanted: Query[ChangeFilter]) -> Page[ChangeOut]:
    """List restarts, deploy markers and changes of setup with their verdicts, newest first."""
    return window.paginate_rows(wanted.changes(), describe_change)


@router.get("/changes.csv", url_name="changes-csv")
def changes_as_csv(request: HttpRequest, wanted: Query[ChangeFilter]) -> HttpResponse:
    records = (
        SimpleNamespace(**vars(change), **_figure_columns(change.figures))
        for change in map(describe_change, wanted.changes().iterator())
    )
    return records_csv("changes", [*fields_of(ChangeOut, without=("figures",)), *_figure_columns(Figures())], records)


@router.post("/changes", response={201: ChangeOut})
def post_marker(request: HttpRequest, marker: MarkerIn) -> Status[ChangeOut]:
    """Mark a deploy, just before or just after its rollout. Poll the change until `is_final` for its verdict."""
    require(request, Role.OPERATOR)
    if (change := add_marker(marker, timezone.now())) is None:
        raise HttpError(404, f"there is no endpoint {marker.endpoint}")
    set_audit_detail(request, f"deploy marker {change.pk} on {marker.endpoint}: {marker.summary}")
    return Status(201, describe_change(change))


@router.get("/changes/{int:id}", response=ChangeDetail, url_name="change")
def get_change(request: HttpRequest, id: int) -> ChangeDetail:
    """Return a change with the other changes of its deploy, and the points of a chart of latency against load."""
    if (detail := change_detail(id)) is None:
        raise HttpError(404, f"there is no change {id}")
    return detail
