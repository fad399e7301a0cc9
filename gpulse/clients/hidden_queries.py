"""The query of a `health_path` or `metrics_url` is a secret, so a placeholder stands in for it.

Only `gpulse.clients.http.Client` puts the real query back, as it sends a request. No page or error message can quote it.
"""

from collections.abc import Mapping

PLACEHOLDERS = {"health_path": "hidden-health-query", "metrics_url": "hidden-metrics-query"}


def query_of(url: str | None) -> str:
    return (url or "").partition("?")[2]


def with_query(url: str, query: str) -> str:
    """Replace the query. An empty one removes it."""
    return url.partition("?")[0] + (f"?{query}" if query else "")


def with_real_query(url: str, queries: Mapping[str, str]) -> str:
    """Replace a placeholder with its setting's query. `queries` is keyed by the setting's name."""
    query = query_of(url)
    for setting, placeholder in PLACEHOLDERS.items():
        if query == placeholder:
            return with_query(url, queries.get(setting, ""))
    return url
