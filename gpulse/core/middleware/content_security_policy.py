"""Sets the Content-Security-Policy: a page loads only gpulse's files, runs no inline script, and cannot be framed."""

import base64
import hashlib
import re
from functools import cache
from pathlib import Path

from django.contrib.staticfiles import finders
from django.http import HttpRequest, HttpResponseBase
from django.utils.deprecation import MiddlewareMixin

HEADER = "Content-Security-Policy"
_BUNDLED_STYLE = re.compile(rb"\.textContent=`(\.maplibregl-[^`]*)`")


@cache
def policy() -> str:
    directives = [
        "default-src 'self'",
        f"style-src 'self' {' '.join(map(_hash_source, _plotly_styles()))}",
        "object-src 'none'",
        "base-uri 'none'",
        "form-action 'self'",
        "frame-ancestors 'none'",
    ]
    return "; ".join(directives)


def _plotly_styles() -> list[bytes]:
    """Return the contents of the two <style> elements that Plotly adds as it loads.

    One is empty, and filled through the DOM. The other is for maps, and differs between versions, so it is read from
    the script that gpulse serves.
    """
    script = finders.find("plotly/plotly.min.js")
    return [b"", *(_BUNDLED_STYLE.findall(Path(script).read_bytes()) if script else [])]


def _hash_source(text: bytes) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text).digest()).decode()}'"


class ContentSecurityPolicyMiddleware(MiddlewareMixin):
    def process_response(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        response.headers.setdefault(HEADER, policy())
        return response
