"""Lends a database connection to short work, such as a request.

Threads that run jobs do not use the pool. Each keeps its own connection, because it holds advisory locks that must end
when the connection is closed.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

from asgiref.sync import sync_to_async
from django.db import DEFAULT_DB_ALIAS, connections

P = ParamSpec("P")
R = TypeVar("R")


@contextmanager
def pooled_connection() -> Iterator[None]:
    """Take a connection from PostgreSQL's pool at the block's first query, and return it when the block ends.

    SQLite has no pool, so its file is opened and closed. A thread that already has a connection keeps that one.
    """
    connection: Any = connections[DEFAULT_DB_ALIAS]
    if connection.connection is not None:
        yield
        return
    connection.uses_pool = True
    try:
        yield
    finally:
        connection.close()
        connection.uses_pool = False


def in_thread(function: Callable[P, R]) -> Callable[P, Awaitable[R]]:
    """Return an async version of `function`, which runs it in a thread with a pooled connection."""
    return sync_to_async(pooled_connection()(function))
