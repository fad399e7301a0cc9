"""API routes that start, cancel, upload, list and compare benchmark runs."""

import json
from datetime import datetime
from typing import Annotated, Any

from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.utils import timezone
from django.utils.http import content_disposition_header
from ninja import Query, Router, Status
from pydantic import BaseModel, Field

from gpulse.bench.files import result_document
from gpulse.bench.result import Result, Sweep
from gpulse.capacity.benchmarks import charts
from gpulse.capacity.benchmarks.command import command_for
from gpulse.capacity.benchmarks.comparison import RunComparison, compare_runs
from gpulse.capacity.benchmarks.lifecycle import cancel_run, delete_run, queue_run, status_reason
from gpulse.capacity.benchmarks.request import RunRequest
from gpulse.capacity.benchmarks.results import result_of
from gpulse.capacity.benchmarks.schemas import RunSetup, RunSummary
from gpulse.capacity.benchmarks.uploads import UploadSpec, read_uploaded_file, upload
from gpulse.capacity.models import LARGE_FIELDS, Run, RunState
from gpulse.common.names import TextLine
from gpulse.core.api.csv_response import csv_response
from gpulse.core.api.pagination import Page, Pagination
from gpulse.core.api.uploads import file_body
from gpulse.core.middleware.auth_middleware import require
from gpulse.core.models import Role
from gpulse.core.timeseries.query import LabelledHistory, TimeRange

router = Router(tags=["benchmarks"])
RunId = Annotated[int, Field(ge=1, lt=2**63)]


class BenchmarkRunOut(RunSummary):
    id: int
    endpoint: str | None
    label: str | None
    sweep: bool
    uploaded: bool
    state: RunState
    reason: str | None
    created_by: str
    dated_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    target_url: str | None
    replicas: int | None


class RunDetail(BenchmarkRunOut):
    progress: dict[str, Any] | None
    settings: RunSetup | None
    command: str | None
    result: Result | Sweep | None


class UploadOut(Page[BenchmarkRunOut]):
    new: int


class RunFilter(BaseModel):
    endpoint: TextLine = ""
    state: RunState | None = None

    def runs(self) -> QuerySet[Run]:
        lookups = {"endpoint__name": self.endpoint, "state": self.state}
        runs = Run.objects.filter(**{name: value for name, value in lookups.items() if value})
        return runs.select_related("endpoint").defer(*LARGE_FIELDS)


class RunPair(BaseModel):
    before: RunId
    after: RunId


def run_by_id(id: int) -> Run:
    return get_object_or_404(Run.objects.select_related("endpoint").defer("charts"), pk=id)


def _run_out(run: Run) -> BenchmarkRunOut:
    return BenchmarkRunOut(
        **run.summary.model_dump(),
        id=run.pk,
        endpoint=run.name or None,
        label=run.label or None,
        sweep=run.is_sweep,
        uploaded=run.is_upload,
        state=RunState(run.state),
        reason=status_reason(run, timezone.now()) or None,
        created_by=run.created_by,
        dated_at=run.dated_at,
        started_at=run.started_at,
        ended_at=run.ended_at,
        target_url=run.target_url or None,
        replicas=run.replicas,
    )


def _run_detail(id: int) -> RunDetail:
    result = result_of(run := run_by_id(id))
    return RunDetail(
        **_run_out(run).model_dump(),
        progress={name: value for name, value in run.progress.items() if name != "steps"} or None,
        settings=run.setup,
        command=command_for(run),
        result=result,
    )


@router.get("/benchmarks", response=Page[BenchmarkRunOut])
def list_runs(request: HttpRequest, window: Query[Pagination], filters: Query[RunFilter]) -> Page[BenchmarkRunOut]:
    return window.paginate_rows(filters.runs(), _run_out)


@router.get("/benchmarks.csv", url_name="benchmarks-csv")
def list_runs_as_csv(request: HttpRequest, filters: Query[RunFilter]) -> HttpResponse:
    header = [
        *(name for name in BenchmarkRunOut.model_fields if name not in RunSummary.model_fields),
        *RunSummary.model_fields,
    ]
    rows = (dict(run) | {"warnings": " ".join(run.warnings)} for run in map(_run_out, filters.runs()))
    return csv_response("benchmarks", header, ([row[name] for name in header] for row in rows))


@router.post("/benchmarks", response={201: RunDetail})
def start_run(request: HttpRequest, run_request: RunRequest) -> Status[RunDetail]:
    return Status(201, _run_detail(queue_run(run_request, require(request, Role.ADMIN).name, timezone.now()).pk))


@router.post("/benchmarks/upload", response={200: UploadOut, 201: UploadOut}, openapi_extra=file_body())
def upload_results(request: HttpRequest, spec: Query[UploadSpec]) -> Status[UploadOut]:
    """Upload a result file, as the body or as a form's `file`. The status is 200 if every result was already stored."""
    actor = require(request, Role.OPERATOR).name
    uploaded = upload(read_uploaded_file(request), spec, actor, timezone.now())
    response = UploadOut(items=list(map(_run_out, uploaded.runs)), count=len(uploaded.runs), new=uploaded.new_count)
    return Status(201 if uploaded.new_count else 200, response)


@router.get("/benchmarks/compare", response=RunComparison)
def compare_two_runs(request: HttpRequest, pair: Query[RunPair]) -> RunComparison:
    return compare_runs(run_by_id(pair.before), run_by_id(pair.after))


@router.get("/benchmarks/{int:id}", response=RunDetail)
def get_run(request: HttpRequest, id: int) -> RunDetail:
    return _run_detail(id)


@router.delete("/benchmarks/{int:id}", response={204: None})
def remove_run(request: HttpRequest, id: int) -> Status[None]:
    require(request, Role.OPERATOR)
    delete_run(run_by_id(id))
    return Status(204, None)


@router.post("/benchmarks/{int:id}/cancel", response=RunDetail)
def ask_to_cancel(request: HttpRequest, id: int) -> RunDetail:
    actor = require(request, Role.ADMIN).name
    cancel_run(run_by_id(id), actor, timezone.now())
    return _run_detail(id)


@router.get("/benchmarks/{int:id}/history", response=LabelledHistory, url_name="benchmark-history")
def run_history(request: HttpRequest, id: int, query: Query[TimeRange]) -> LabelledHistory:
    """Return the time series of the whole run, or only the span given by `range`, `start` or `end`."""
    history = charts.history_of(run_by_id(id), now := timezone.now())
    return history.between(*query.span(now)) if query.model_fields_set else history


@router.get("/benchmarks/{int:id}/result", url_name="benchmark-result")
def download_result(request: HttpRequest, id: int) -> HttpResponse:
    """Download the result in the format of `gpulse bench --save-result`."""
    if (result := result_of(run_by_id(id))) is None:
        raise Http404
    headers = {"Content-Disposition": content_disposition_header(True, f"benchmark-{id}.json")}
    return HttpResponse(json.dumps(result_document(result)), content_type="application/json", headers=headers)
