"""The paste page and its API route. A log is read and forgotten: nothing of it is stored."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated

from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.cache import never_cache
from ninja import Query, Router
from ninja.errors import HttpError

from gpulse.clients.http import parse_object
from gpulse.common.errors import InputError
from gpulse.common.json_limits import JsonOverLimit, check_json_limits
from gpulse.core.api.uploads import file_body
from gpulse.dashboard.forms.base import CONFIG_FORMAT_CHOICES, CONFIG_FORMAT_NAMES
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.logs.analysis import Diagnosis, diagnose
from gpulse.diagnosis.logs.decoding import PIECE_BYTES, LogError

MAX_UPLOAD_BYTES = 64 * 2**20
TOO_LARGE = f"the upload is over {MAX_UPLOAD_BYTES // 2**20} MiB; gzip it, or send its end"

router = Router(tags=["diagnose"])


@never_cache
def page(request: HttpRequest) -> HttpResponse:
    chosen = request.POST.get("as", "")
    context: dict[str, object] = {"title": "Diagnose", "forms": CONFIG_FORMAT_CHOICES, "chosen": chosen}
    if request.method != "POST":
        return render(request, "diagnose.html", context)
    try:
        diagnosis = diagnose(log_chunks(request), ConfigFormat(chosen) if chosen in CONFIG_FORMAT_NAMES else None)
    except (LogError, RequestDataTooBig) as error:
        return render(request, "diagnose.html", context | {"error": error}, status=400)
    findings = [
        (
            finding,
            finding.changes.get(diagnosis.form),
            [(CONFIG_FORMAT_NAMES[form], change) for form, change in finding.changes.items() if form != diagnosis.form],
        )
        for finding in diagnosis.findings
    ]
    longest = max((phase.seconds or 0 for phase in diagnosis.timeline.phases), default=0)
    return render(
        request, "diagnose.html", context | {"diagnosis": diagnosis, "findings": findings, "longest": longest}
    )


@router.post("/diagnose", response=Diagnosis, openapi_extra=file_body("log"))
def diagnose_log(request: HttpRequest, form: Annotated[ConfigFormat | None, Query(alias="as")] = None) -> Diagnosis:
    """The body is the log itself, plain or gzipped; or a form's `file`; or JSON with the log as `log`."""
    try:
        return diagnose(log_chunks(request), form)
    except RequestDataTooBig as error:
        raise HttpError(413, str(error)) from None
    except LogError as error:
        raise InputError(str(error)) from None


def log_chunks(request: HttpRequest) -> Iterable[bytes]:
    if int(request.headers.get("Content-Length") or 0) > MAX_UPLOAD_BYTES:
        raise RequestDataTooBig(TOO_LARGE)
    if request.content_type == "multipart/form-data":
        if upload := request.FILES.get("file"):
            return upload.chunks(PIECE_BYTES)
        return [request.POST.get("log", "").encode()]
    if request.content_type == "application/json":
        body = b"".join(_body(request))
        return [_log_in(body)]
    return _body(request)


def _log_in(body: bytes) -> bytes:
    """JSON that is no `{"log": ...}` is itself the log."""
    try:
        check_json_limits(body)
    except JsonOverLimit:
        return body
    fields = parse_object(body.decode(json.detect_encoding(body), "replace"))
    if not isinstance(log := fields.get("log"), str):
        return body
    if "as" in fields:  # any other field may be a JSON log line's own
        raise LogError("give `as` in the query string, not in the body")
    return log.encode(errors="replace")


def _body(request: HttpRequest) -> Iterator[bytes]:
    size = 0
    while piece := request.read(PIECE_BYTES):
        if (size := size + len(piece)) > MAX_UPLOAD_BYTES:
            raise RequestDataTooBig(TOO_LARGE)
        yield piece
