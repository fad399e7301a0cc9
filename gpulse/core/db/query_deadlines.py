"""The time limits of a PostgreSQL query. `gpulse.core.db.postgresql` enforces them; this module imports no driver."""

# How long a query may receive no data before a second connection checks that PostgreSQL is still running it.
MAX_SILENCE_SECONDS = 10.0
# How long a server process waits for any query, even one that PostgreSQL is running or that waits for a lock.
MAX_QUERY_SECONDS = 120.0

_is_serving = False


def limit_query_time() -> None:
    """Apply MAX_QUERY_SECONDS from now on. A server calls this once it has migrated; a backup or restore never does."""
    global _is_serving
    _is_serving = True


def is_overdue(seconds: float) -> bool:
    return _is_serving and seconds > MAX_QUERY_SECONDS
