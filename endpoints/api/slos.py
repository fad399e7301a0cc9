"""The API routes for SLOs and their error budgets."""

from datetime import timedelta

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.utils import timezone
from ninja import Query, Router
from pydantic import Field

from endpoints.latency.slo.budgets import Slo, slos_of
from endpoints.latency.slo.objectives import ObjectiveName
from endpoints.models import Endpoint
from endpoints.snapshot_loader import ENDPOINTS
from gpulse.common.durations import Duration
from gpulse.common.names import TextLine
from gpulse.core.api.label_filter import LabelQuery
from gpulse.core.api.pagination import Page, Pagination
from gpulse.core.api.record_csv import fields_of, records_csv
from gpulse.core.timeseries.months import MonthOrTimeRange

router = Router(tags=["overview"])


class SloQuery(MonthOrTimeRange, LabelQuery):
    range: Duration = Field(timedelta(days=30), ge=timedelta(minutes=1))
    endpoint: TextLine | None = None
    objective: ObjectiveName | None = None

    def slos(self) -> list[Slo]:
        start, end = self.past_span(timezone.now())
        rows = (
            [get_object_or_404(Endpoint.with_retired, name=self.endpoint)]
            if self.endpoint
            else ENDPOINTS.read().values()
        )
        found = slos_of([row for row in rows if self.fits(row.spec.labels)], start, end)
        return [slo for slo in found if self.objective in (None, slo.objective)]


@router.get("/slos", response=Page[Slo])
def list_slos(request: HttpRequest, pagination: Query[Pagination], query: Query[SloQuery]) -> Page[Slo]:
    """List each objective's share of good requests, error budget and burn rate, by default over the last 30 days."""
    return pagination.of(query.slos(), lambda slo: slo)


@router.get("/slos.csv", url_name="slos-csv")
def slos_as_csv(request: HttpRequest, query: Query[SloQuery]) -> HttpResponse:
    return records_csv("slos", fields_of(Slo), query.slos())
