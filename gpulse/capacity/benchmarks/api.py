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
from gpulse.capacity.benchmarks.comparing import RunComparison, compare_runs
from gpulse.capacity.benchmarks.lifecycle import cancel_run, delete_run, queue_run, standing_of
from gpulse.capacity.benchmarks.request import RunRequest
from gpulse.capacity.benchmarks.results import measured_of
from gpulse.capacity.benchmarks.stored import Setup, Summary
from gpulse.capacity.benchmarks.uploads import UploadSpec, file_in, upload
from gpulse.capacity.models import BULKY, Run, RunState
from gpulse.common.names import Line
from gpulse.core.api.csv_response import csv_response
from gpulse.core.api.pagination import Page, Window
from gpulse.core.api.uploads import file_body
from gpulse.core.middleware.auth_middleware import require
from gpulse.core.models import Role
from gpulse.core.timeseries.query import History, Range

router = Router(tags=["benchmarks"])
RunId = Annotated[int, Field(ge=1, lt=2**63)]


class RunOut(Summary):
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


class RunDetail(RunOut):
    progress: dict[str, Any] | None
    settings: Setup | None
    command: str | None
    result: Result | Sweep | None


class UploadOut(Page[RunOut]):
    new: int


class RunFilter(BaseModel):
    endpoint: Line = ""
    state: RunState | None = None

    def runs(self) -> QuerySet[Run]:
        wanted = {"endpoint__name": self.endpoint, "state": self.state}
        runs = Run.objects.filter(**{name: value for name, value in wanted.items() if value})
        return runs.select_related("endpoint").defer(*BULKY)


class Pair(BaseModel):
    before: RunId
    after: RunId


def run_by_id(id: int) -> Run:
    return get_object_or_404(Run.objects.select_related("endpoint").defer("charts"), pk=id)


def _describe(run: Run) -> RunOut:
    return RunOut(
        **run.summary.model_dump(),
        id=run.pk,
        endpoint=run.name or None,
        label=run.label or None,
        sweep=run.is_sweep,
        uploaded=run.is_upload,
        state=RunState(run.state),
        reason=standing_of(run, timezone.now()) or None,
        created_by=run.created_by,
        dated_at=run.dated_at,
        started_at=run.started_at,
        ended_at=run.ended_at,
        target_url=run.target_url or None,
        replicas=run.replicas,
    )


def _in_detail(id: int) -> RunDetail:
    measured = measured_of(run := run_by_id(id))
    return RunDetail(
        **_describe(run).model_dump(),
        progress={name: value for name, value in run.progress.items() if name != "steps"} or None,
        settings=run.setup,
        command=command_for(run),
        result=measured,
    )


@router.get("/benchmarks", response=Page[RunOut])
def list_runs(request: HttpRequest, window: Query[Window], wanted: Query[RunFilter]) -> Page[RunOut]:
    return window.of_rows(wanted.runs(), _describe)


@router.get("/benchmarks.csv", url_name="benchmarks-csv")
def list_runs_as_csv(request: HttpRequest, wanted: Query[RunFilter]) -> HttpResponse:
    header = [*(name for name in RunOut.model_fields if name not in Summary.model_fields), *Summary.model_fields]
    rows = (dict(one) | {"warnings": " ".join(one.warnings)} for one in map(_describe, wanted.runs()))
    return csv_response("benchmarks", header, ([row[name] for name in header] for row in rows))


@router.post("/benchmarks", response={201: RunDetail})
def start_run(request: HttpRequest, wish: RunRequest) -> Status[RunDetail]:
    return Status(201, _in_detail(queue_run(wish, require(request, Role.ADMIN).name, timezone.now()).pk))


@router.post("/benchmarks/upload", response={200: UploadOut, 201: UploadOut}, openapi_extra=file_body())
def upload_results(request: HttpRequest, spec: Query[UploadSpec]) -> Status[UploadOut]:
    """The body is the result file itself, or a form's `file`. 200 when all of it was already there."""
    actor = require(request, Role.OPERATOR).name
    done = upload(file_in(request), spec, actor, timezone.now())
    answer = UploadOut(items=list(map(_describe, done.runs)), count=len(done.runs), new=done.new_count)
    return Status(201 if done.new_count else 200, answer)


@router.get("/benchmarks/compare", response=RunComparison)
def compare_two_runs(request: HttpRequest, pair: Query[Pair]) -> RunComparison:
    return compare_runs(run_by_id(pair.before), run_by_id(pair.after))


@router.get("/benchmarks/{int:id}", response=RunDetail)
def get_run(request: HttpRequest, id: int) -> RunDetail:
    return _in_detail(id)


@router.delete("/benchmarks/{int:id}", response={204: None})
def remove_run(request: HttpRequest, id: int) -> Status[None]:
    require(request, Role.OPERATOR)
    delete_run(run_by_id(id))
    return Status(204, None)


@router.post("/benchmarks/{int:id}/cancel", response=RunDetail)
def ask_to_cancel(request: HttpRequest, id: int) -> RunDetail:
    actor = require(request, Role.ADMIN).name
    cancel_run(run_by_id(id), actor, timezone.now())
    return _in_detail(id)


@router.get("/benchmarks/{int:id}/history", response=History, url_name="benchmark-history")
def run_history(request: HttpRequest, id: int, query: Query[Range]) -> History:
    """The whole run. With `range`, `start` or `end`, only that span of it."""
    history = charts.history_of(run_by_id(id), now := timezone.now())
    return history.between(*query.span(now)) if query.model_fields_set else history


@router.get("/benchmarks/{int:id}/result", url_name="benchmark-result")
def download_result(request: HttpRequest, id: int) -> HttpResponse:
    """As `gpulse bench --save-result` writes it."""
    if (measured := measured_of(run_by_id(id))) is None:
        raise Http404
    headers = {"Content-Disposition": content_disposition_header(True, f"benchmark-{id}.json")}
    return HttpResponse(json.dumps(result_document(measured)), content_type="application/json", headers=headers)
