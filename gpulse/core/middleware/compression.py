"""Compresses responses, and serves the static files compressed and with long-lived cache headers."""

import gzip
import re
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Any

from django.conf import settings
from django.contrib.staticfiles import finders
from django.http import HttpRequest, HttpResponseBase
from django.middleware.gzip import GZipMiddleware, re_accepts_gzip
from whitenoise.middleware import WhiteNoiseMiddleware

_STATIC_PATH = re.compile(r"/static/[0-9a-f]+/(.+)")


class CompressionMiddleware(GZipMiddleware):
    """Django's gzip middleware, except for responses marked `no-store`.

    Those may show a secret, which the length of a compressed response can give away (the BREACH attack).
    """

    def process_response(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        if "no-store" in response.get("Cache-Control", ""):
            return response
        return super().process_response(request, response)


class StaticFilesMiddleware(WhiteNoiseMiddleware):  # type: ignore[misc]
    """Serves the static files from where they are installed, so that nothing has to be collected or written first.

    `STATIC_URL` contains a hash of the files, so a browser may keep them for good. A URL with another hash comes from a
    page of another version, as during a rolling upgrade. It gets this version's file, which must not be kept.
    """

    def __call__(self, request: HttpRequest) -> Any:
        match = _STATIC_PATH.fullmatch(request.path_info)
        if not (match and (file := self.files.get(f"{settings.STATIC_URL}{match[1]}"))):
            return self.get_response(request)
        response, is_current = self.serve(file, request), request.path_info.startswith(settings.STATIC_URL)
        response["Cache-Control"] = "max-age=31536000, public, immutable" if is_current else "no-store"
        response["Vary"] = "Accept-Encoding"
        accepts_gzip = re_accepts_gzip.search(request.headers.get("Accept-Encoding", ""))
        if accepts_gzip and request.method == "GET" and response.status_code == HTTPStatus.OK:
            response.streaming_content = [content := _compress(match[1])]
            response["Content-Encoding"], response["Content-Length"] = "gzip", len(content)
        return response


@cache
def _compress(name: str) -> bytes:
    return gzip.compress(Path(str(finders.find(name))).read_bytes(), compresslevel=6)
