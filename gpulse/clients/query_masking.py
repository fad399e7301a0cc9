"""Replaces the query string of a `health_path` or `metrics_url` with a fixed marker, since it may hold a secret.

Only `gpulse.clients.http.Client` restores the real query string, at the moment it sends a request, so no page or error
message can quote the secret.
"""

from collections.abc import Mapping

PLACEHOLDERS = {"health_path": "hidden-health-query", "metrics_url": "hidden-metrics-query"}


def query_of(url: str | None) -> str:
    return (url or "").partition("?")[2]


def with_query(url: str, query: str) -> str:
    """Return `url` with its query string replaced. An empty `query` removes it."""
    return url.partition("?")[0] + (f"?{query}" if query else "")


def with_real_query(url: str, queries: Mapping[str, str]) -> str:
    """Return `url` with its marker replaced by the real query string.

    `queries` holds the real query strings, under the keys `health_path` and `metrics_url`.
    """
    query = query_of(url)
    for setting, placeholder in PLACEHOLDERS.items():
        if query == placeholder:
            return with_query(url, queries.get(setting, ""))
    return url
