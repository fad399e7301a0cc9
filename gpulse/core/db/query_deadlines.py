"""How long a query may take on PostgreSQL. `gpulse.core.db.postgresql` enforces it; this module loads no driver."""

# With no byte from the server, and no sign on a second connection that it is working on the query.
MAX_SILENCE_SECONDS = 10.0
# In a running server, also while PostgreSQL is working on the query or waiting for a lock.
MAX_QUERY_SECONDS = 120.0

_is_serving = False


def limit_query_time() -> None:
    """Apply MAX_QUERY_SECONDS from now on. A server calls this once it has migrated; a backup or restore never does."""
    global _is_serving
    _is_serving = True


def is_overdue(seconds: float) -> bool:
    return _is_serving and seconds > MAX_QUERY_SECONDS
