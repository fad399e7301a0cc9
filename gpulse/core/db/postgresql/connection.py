"""A psycopg connection that gives up when PostgreSQL stops responding.

A proxy that has lost its upstream still acknowledges TCP, so keepalives notice nothing, and the error of a
`statement_timeout` never arrives. Only the client can detect this. After a period without data, the client asks on a
second connection whether the server is still running the query. If so, the client keeps waiting, so that migrations and
restores may take long.
"""

import logging
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self, TypeVar

import psycopg
from psycopg.abc import PQGen

from gpulse.core.db import query_deadlines

logger = logging.getLogger(__name__)
T = TypeVar("T")

# A session is identified by its pid and start time, since after a failover the pid alone could name another session.
# The pid is read by a query, because a connection pooler gives its clients a made-up one.
_OWN_SESSION = "SELECT pid, backend_start FROM pg_stat_activity WHERE pid = pg_backend_pid()"
_OF_SESSION = "FROM pg_stat_activity WHERE pid = %s AND backend_start = %s"
# A session that finished its query within the last second also counts as working: its response may be on the way.
_IS_WORKING = f"""
SELECT 1 {_OF_SESSION} AND (
    state IN ('active', 'disabled') AND wait_event_type IS DISTINCT FROM 'Client'
    OR state_change > clock_timestamp() - interval '1 second'
)
"""
_TERMINATE = f"SELECT pg_terminate_backend(pid) {_OF_SESSION}"
# Matched against the error's text, because libpq gives no SQLSTATE for a refused connection.
_NO_FREE_SLOT = re.compile("too many (clients|connections)|connection slots|max_client_conn")


@dataclass(frozen=True)
class _BackendSession:
    pid: int
    started_at: datetime


# Sessions that this process gave up on, and that may still hold their locks on the server.
_abandoned: set[_BackendSession] = set()


class DeadlineConnection(psycopg.Connection[Any]):
    _parameters: dict[str, Any]
    _session: _BackendSession | None = None  # None while opening, and on a connection that checks on another

    @classmethod
    def connect(cls, conninfo: str = "", *, autocommit: bool = False, **parameters: Any) -> Self:
        connection = super().connect(conninfo, autocommit=True, **parameters)
        try:
            connection._terminate_abandoned()
            if row := connection.execute(_OWN_SESSION).fetchone():
                connection._parameters, connection._session = parameters, _BackendSession(*row)
            connection.autocommit = autocommit
        except BaseException:
            connection.close()
            raise
        return connection

    def wait(self, gen: PQGen[T], *args: Any, **options: Any) -> T:
        """Apply the deadline. psycopg passes every query, commit and fetch through this method."""
        return super().wait(self._with_deadline(gen), *args, **options)

    def _with_deadline(self, exchange: PQGen[T]) -> PQGen[T]:
        began_at = checked_at = time.monotonic()
        try:
            awaited = next(exchange)
            while True:
                is_ready = yield awaited  # psycopg also resumes this ten times a second while nothing happens
                if is_ready:
                    checked_at = time.monotonic()
                elif time.monotonic() - checked_at > query_deadlines.MAX_SILENCE_SECONDS:
                    self._check_on_query(time.monotonic() - began_at)
                    checked_at = time.monotonic()
                awaited = exchange.send(is_ready)
        except StopIteration as end:
            result: T = end.value
            return result

    def _check_on_query(self, seconds: float) -> None:
        """Return if the query is worth waiting for. Otherwise close this connection and raise."""
        if query_deadlines.is_overdue(seconds):
            problem = f"PostgreSQL has not finished a query in {seconds:.0f} s"
        elif self._is_server_working():
            return
        else:
            problem = f"the connection to PostgreSQL went silent: no response in {seconds:.0f} s"
        self.pgconn.finish()
        if self._session:
            _abandoned.add(self._session)
            logger.warning("Dropped a database connection, because %s", problem)
        raise psycopg.OperationalError(problem)

    def _is_server_working(self) -> bool:
        if self._session is None:
            return False
        try:
            with super().connect(autocommit=True, **self._parameters) as second:
                return second.execute(_IS_WORKING, [self._session.pid, self._session.started_at]).fetchone() is not None
        except psycopg.Error as error:
            return bool(_NO_FREE_SLOT.search(str(error)))  # the server is up, but has no free connection

    def _terminate_abandoned(self) -> None:
        """Terminate the sessions that this process gave up on, which frees their advisory locks and row locks."""
        for session in list(_abandoned):
            # Without the privilege, the server's idle timeouts end the session.
            with suppress(psycopg.errors.InsufficientPrivilege):
                self.execute(_TERMINATE, [session.pid, session.started_at])
            _abandoned.discard(session)
