"""Recognizes a browser's form among the requests, and finds the page that it came from."""

from urllib.parse import urlsplit

from django.conf import settings
from django.http import HttpRequest, QueryDict
from django.utils.http import url_has_allowed_host_and_scheme

_FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data")


def is_page(request: HttpRequest) -> bool:
    return not request.path.startswith(("/api/", "/metrics", "/healthz"))


def is_form_post(request: HttpRequest) -> bool:
    return request.method == "POST" and request.content_type in _FORM_TYPES and is_page(request)


def is_connection_test(sent: QueryDict) -> bool:
    """Return whether the form was sent by its Test button, which saves nothing."""
    return "test" in sent


def referring_page(request: HttpRequest) -> str | None:
    """Return the path and query of the page that sent the request, or None if it is unknown or on another site."""
    referer, hosts = request.headers.get("Referer", ""), {request.get_host(), urlsplit(settings.PUBLIC_URL).netloc}
    if not url_has_allowed_host_and_scheme(referer, hosts):
        return None
    page = urlsplit(referer)._replace(scheme="", netloc="").geturl()
    return page if url_has_allowed_host_and_scheme(page, None) else None
