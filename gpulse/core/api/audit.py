"""The /api/v1 routes for the audit log."""

from datetime import datetime
from typing import Annotated

from django.http import HttpRequest, HttpResponse
from ninja import Query, Router
from pydantic import BaseModel, BeforeValidator

from gpulse.core.api.csv_response import csv_response
from gpulse.core.api.pagination import Page, Pagination
from gpulse.core.audit.log import AuditFilter
from gpulse.core.auth.principals import Via
from gpulse.core.middleware.auth_middleware import require
from gpulse.core.models import AuditEntry, AuditOutcome, Role

router = Router(tags=["access"])
_MAX_CSV_ROWS = 100_000


def _lines(value: object) -> object:
    return value.splitlines() if isinstance(value, str) else value


class AuditEntryOut(BaseModel):
    id: int
    at: datetime
    actor: str
    via: Via
    address: str
    action: str
    detail: str
    outcome: AuditOutcome
    times: int
    changes: Annotated[list[str], BeforeValidator(_lines)]


def describe_entry(entry: AuditEntry) -> AuditEntryOut:
    return AuditEntryOut.model_validate(entry, from_attributes=True)


@router.get("/audit", response=Page[AuditEntryOut])
def list_audit_entries(
    request: HttpRequest, filters: Query[AuditFilter], pagination: Query[Pagination]
) -> Page[AuditEntryOut]:
    """List the matching entries, newest first."""
    require(request, Role.ADMIN)
    return pagination.paginate_rows(filters.entries(), describe_entry)


@router.get("/audit.csv")
def audit_csv(request: HttpRequest, filters: Query[AuditFilter]) -> HttpResponse:
    """Download the newest 100,000 matching entries as CSV."""
    require(request, Role.ADMIN)
    columns = list(AuditEntryOut.model_fields)
    return csv_response("audit", columns, filters.entries().values_list(*columns)[:_MAX_CSV_ROWS])
