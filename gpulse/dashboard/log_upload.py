"""The paste page and its API route. A log is read and forgotten: nothing of it is stored."""

import json
from collections.abc import Iterable, Iterator

from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest

from gpulse.clients.http import parse_object
from gpulse.common.json_limits import JsonOverLimit, check_json_limits
from gpulse.diagnosis.logs.decoding import PIECE_BYTES, LogError

MAX_UPLOAD_BYTES = 64 * 2**20
TOO_LARGE = f"the upload is over {MAX_UPLOAD_BYTES // 2**20} MiB; gzip it, or send its end"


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
