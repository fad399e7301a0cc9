"""Stores uploaded result files from `gpulse bench` or `vllm bench serve` as runs."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated

from django.core.exceptions import RequestDataTooBig
from django.db import transaction
from django.http import HttpRequest
from pydantic import BaseModel, Field

from endpoints.snapshot import EndpointView
from gpulse.bench.errors import BadInput
from gpulse.bench.files import check_result_shape, read_result
from gpulse.bench.result import Result, Sweep
from gpulse.capacity.benchmarks.lifecycle import lock_endpoint
from gpulse.capacity.benchmarks.results import digest_of, final_state_of, result_columns, step_results
from gpulse.capacity.benchmarks.schemas import RunSetup
from gpulse.capacity.benchmarks.settings_diff import setup_of
from gpulse.capacity.benchmarks.target import view_named, working_replicas
from gpulse.capacity.models import Run
from gpulse.common.errors import InputError
from gpulse.common.names import TextLine
from gpulse.common.text import decode_text

MAX_BYTES = 64 * 2**20
MAX_RESULTS = 100
TOO_LARGE = f"the file is over {MAX_BYTES // 2**20} MiB; save it without --save-detailed"
_MAX_STORED_BYTES = 4 * 2**20
_RECENT = timedelta(minutes=15)
_MAX_CLOCK_SKEW = timedelta(minutes=5)
# Forecasts ignore the period in which a benchmark ran, so an upload must not claim an unlimited duration.
_MAX_PLAUSIBLE_DURATION = timedelta(days=2)
_NEXT_DOCUMENT = re.compile(r"\S")


class UploadSpec(BaseModel):
    endpoint: TextLine = ""
    replicas: Annotated[int, Field(ge=1, le=10_000)] | None = Field(
        None, description="How many replicas served the load."
    )
    label: TextLine = ""


@dataclass(frozen=True)
class UploadResult:
    runs: list[Run]
    new_count: int


def read_uploaded_file(request: HttpRequest) -> bytes:
    """Return the form's `file` field, or else the request body."""
    if int(request.headers.get("Content-Length") or 0) > MAX_BYTES:
        raise RequestDataTooBig(TOO_LARGE)
    if request.content_type != "multipart/form-data":
        content = request.read(MAX_BYTES + 1)
    elif file := request.FILES.get("file"):
        content = file.read(MAX_BYTES + 1)
    else:
        raise InputError("choose a result file")
    if len(content) > MAX_BYTES:
        raise RequestDataTooBig(TOO_LARGE)
    return content


def upload(content: bytes, spec: UploadSpec, actor: str, now: datetime) -> UploadResult:
    """Store all of a file's results, or none.

    A result that is already stored only gets the new label and replica count.
    """
    endpoint = view_named(spec.endpoint, now) if spec.endpoint else None
    try:
        results = [_storable(read_result(document)) for document in _documents(content)]
    except BadInput as error:
        raise InputError(f"the file {error}") from None
    with transaction.atomic():
        if endpoint:
            lock_endpoint(endpoint.row)
        stored = [_store(measured, endpoint, spec, actor, now) for measured in results]
    return UploadResult(list(dict.fromkeys(run for run, _ in stored)), sum(is_new for _, is_new in stored))


def _documents(content: bytes) -> Iterator[bytes]:
    """Yield each JSON document in the file; `--append-result` writes several.

    The lists that `--save-detailed` adds are dropped, including the generated texts.
    """
    check_result_shape(content)
    decoder, offset = json.JSONDecoder(), 0
    text = decode_text(content)
    try:
        for count in range(MAX_RESULTS + 1):
            if not (match := _NEXT_DOCUMENT.search(text, offset)):
                if count == 0:
                    raise BadInput("is empty")
                return
            document, offset = decoder.raw_decode(text, match.start())
            if isinstance(document, dict):
                document = {name: value for name, value in document.items() if not isinstance(value, list)}
            if len(kept := json.dumps(document).encode()) > _MAX_STORED_BYTES:
                raise BadInput(f"has over {_MAX_STORED_BYTES // 2**20} MiB in one result, apart from its details")
            yield kept
    except BadInput:
        raise
    except (ValueError, RecursionError):
        raise BadInput("is not whole JSON; upload the file that --save-result writes") from None
    raise BadInput(f"holds over {MAX_RESULTS} results")


def _storable(measured: Result | Sweep) -> Result | Sweep:
    """Return the result if PostgreSQL can store it. A plan's free-form extra body may hold NUL or a lone surrogate."""
    with suppress(ValueError):
        if "\\u0000" not in measured.model_dump_json():
            return measured
    raise BadInput("holds characters that are not text")


def _store(
    measured: Result | Sweep, endpoint: EndpointView | None, spec: UploadSpec, actor: str, now: datetime
) -> tuple[Run, bool]:
    start, end = measured.started_at, measured.ended_at
    if not (start and end and end - _MAX_PLAUSIBLE_DURATION <= start <= end <= now + _MAX_CLOCK_SKEW):
        start = end = None
    setup = _setup_if_unchanged(measured, endpoint, start, end, now) if endpoint and start and end else None
    is_one_server = setup and endpoint and len(endpoint.replicas) == 1 and not endpoint.row.spec.platform
    own_label = measured.plan.label if isinstance(measured, Sweep) else measured.label
    state, reason = final_state_of(measured)
    row = endpoint.row if endpoint else None
    run, is_new = Run.objects.get_or_create(
        digest=digest_of(measured, row.pk if row else None),
        defaults={
            "endpoint": row,
            "endpoint_name": spec.endpoint,
            "is_sweep": isinstance(measured, Sweep),
            "label": (own_label or "")[:200],
            "state": state,
            "reason": reason,
            "created_by": actor,
            "created_at": now,
            "started_at": start,
            "ended_at": end,
            "dated_at": min(start or _local_date(measured) or now, now),
            "replicas": 1 if is_one_server else None,
            "setup_json": setup.model_dump() if setup else None,
            **result_columns(measured),
        },
    )
    if run.is_upload:
        run.label, run.replicas = spec.label or run.label, spec.replicas or run.replicas
        run.save(update_fields=["label", "replicas"])
    return run, is_new


def _local_date(measured: Result | Sweep) -> datetime | None:
    """Return vLLM's `date` as if it were UTC. It has no time zone, so it is only good for ordering runs."""
    try:
        date = datetime.strptime(getattr(measured, "date", None) or "", "%Y%m%d-%H%M%S").replace(tzinfo=UTC)
    except ValueError:
        return None
    return date if date.year >= 2000 else None


def _setup_if_unchanged(
    measured: Result | Sweep, endpoint: EndpointView, start: datetime, end: datetime, now: datetime
) -> RunSetup | None:
    """Return the endpoint's current settings if they also applied to the uploaded run, or else None.

    The settings applied if the run has just ended, it used one of the endpoint's models, and the endpoint has not
    changed since the run started.
    """
    models = {part.model_id for part in step_results(measured)}
    changes = endpoint.row.changes.filter(at__gte=start).exclude(kind="benchmark")
    if now - end > _RECENT or not models <= set(endpoint.models) or changes.exists():
        return None
    return setup_of(endpoint, working_replicas(endpoint))
