"""Validates and resolves an endpoint's `metrics_url` setting.

`metrics_url` can select only another port or path on the replica's own host, so the API key goes to no other host.
"""

import re
from urllib.parse import urlsplit

from gpulse.clients.addresses import check_url, host_and_port
from gpulse.clients.engines.fetcher import NO_METRICS

_ANY_HOST = "http://replica"


def validate_metrics_url(text: str) -> str:
    """Accept `none`, a full URL, or a URL without a host: `:8002`, `:8002/metrics` or `/stats`."""
    if text.lower() == NO_METRICS:
        return NO_METRICS
    text = f":{text}" if re.fullmatch(r"\d+(/.*)?", text) else text
    text = text if _lacks_host(text) or "://" in text else f"http://{text}"
    if urlsplit(check_url(_with_host(text))).username is not None:
        raise ValueError("must not hold a user name or password")
    return text


def metrics_host(metrics_url: str) -> str | None:
    return None if metrics_url == NO_METRICS or _lacks_host(metrics_url) else host_and_port(metrics_url)[0]


def resolve_metrics_url(url: str, metrics_url: str) -> str:
    """Return the metrics URL of the replica at `url`. A host in `metrics_url` is replaced by the replica's host."""
    if metrics_url == NO_METRICS:
        return NO_METRICS
    own, given = urlsplit(url), urlsplit(_with_host(metrics_url))
    host = f"[{own.hostname}]" if ":" in (own.hostname or "") else own.hostname
    scheme = own.scheme if _lacks_host(metrics_url) else given.scheme
    port = own.port if metrics_url.startswith("/") else given.port
    path = given.path if given.path.strip("/") else "/metrics"
    return given._replace(scheme=scheme, netloc=f"{host}:{port}" if port else f"{host}", path=path).geturl()


def _lacks_host(text: str) -> bool:
    return text.startswith((":", "/"))


def _with_host(text: str) -> str:
    return _ANY_HOST + text if _lacks_host(text) else text
