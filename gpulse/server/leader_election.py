"""Elects one process as the leader, by a lock in the database.

| The leader | Loses the lock because |
|---|---|
| dies | its connection or file is closed |
| freezes, or its machine vanishes | PostgreSQL ends its idle session |
| stops evaluating for any other reason | a standby evicts it |

An evicted leader may go on for a moment, so every job must still be safe to run twice at once.
"""

import fcntl
import logging
import os
import secrets
import threading
from contextlib import suppress
from datetime import datetime
from typing import IO

from django.conf import settings
from django.db import ProgrammingError, connection

from gpulse.core import heartbeats
from gpulse.core.db.locks import advisory_key

logger = logging.getLogger(__name__)

ROUND_SECONDS = 1
# Rounds are counted, not timed, so that a standby which was itself suspended evicts nobody.
STALLED_ROUNDS = 10
_MAX_STALLED_ROUNDS = 80
_BACK_OFF_ROUNDS = 600

# A session can take a lock that it already holds, so this query also keeps the leader's session from going idle.
_ACQUIRE = "SELECT set_config('idle_session_timeout', '4s', false) WHERE pg_try_advisory_lock(%s)"
_LOCK_HOLDERS = "FROM pg_stat_activity JOIN pg_locks USING (pid) WHERE datname = current_database()"
_HOLDER = f"SELECT application_name {_LOCK_HOLDERS} AND locktype = 'advisory' AND objid = %s"
_EVICT = f"""
SELECT pg_terminate_backend(pid, 1000) FROM (
    SELECT DISTINCT pid {_LOCK_HOLDERS}
    AND application_name = %s AND application_name <> current_setting('application_name')
) AS sessions
"""


class LeaderElection:
    def __init__(self) -> None:
        self.is_leader = threading.Event()
        self._lock = AdvisoryLock() if connection.vendor == "postgresql" else FileLock()
        self._leader: str | None = None
        self._evaluated_at: datetime | None = None
        self._stalled_rounds = self._rounds_since_eviction = 0
        self._max_stalled_rounds = STALLED_ROUNDS

    def elect_leader(self) -> None:
        """Run one round of the election. Always call this from the same thread, whose connection holds the lock."""
        self._rounds_since_eviction += 1
        if self._rounds_since_eviction > _BACK_OFF_ROUNDS:
            self._max_stalled_rounds = STALLED_ROUNDS
        try:
            is_held = self._lock.acquire()
            if not is_held and self._has_leader_stalled():
                is_held = self._take_over()
            if is_held and self._leader:
                self._lock.evict(self._leader)  # a frozen leader's other sessions still hold their locks
                self._leader = None
        except Exception:
            self._leader = None
            self.is_leader.clear()
            raise
        if is_held:
            self.is_leader.set()
        else:
            self.is_leader.clear()

    def _has_leader_stalled(self) -> bool:
        earlier = (self._leader, self._evaluated_at)
        self._leader, self._evaluated_at = self._lock.holder(), heartbeats.last_beat(heartbeats.EVALUATION)
        self._stalled_rounds = self._stalled_rounds + 1 if (self._leader, self._evaluated_at) == earlier else 0
        return self._stalled_rounds >= self._max_stalled_rounds

    def _take_over(self) -> bool:
        logger.warning("The leader has not evaluated for %d s, so this process takes over", self._stalled_rounds)
        # Wait longer next time. Otherwise processes whose passes are merely slow would keep interrupting each other.
        self._max_stalled_rounds = min(2 * self._max_stalled_rounds, _MAX_STALLED_ROUNDS)
        self._stalled_rounds = self._rounds_since_eviction = 0
        if self._leader:
            self._lock.evict(self._leader)
            self._leader = None
        return self._lock.acquire()


class AdvisoryLock:
    """The leader's lock on PostgreSQL. A process is known by the `application_name` of its sessions."""

    def __init__(self) -> None:
        self._key = advisory_key("leader")
        options = connection.settings_dict["OPTIONS"]  # shared by every thread's connection
        options["application_name"] = f"{options.get('application_name', 'gpulse')[:40]} {secrets.token_hex(4)}"

    def acquire(self) -> bool:
        with connection.cursor() as cursor:
            return cursor.execute(_ACQUIRE, [self._key]).fetchone() is not None

    def holder(self) -> str | None:
        with connection.cursor() as cursor:
            row = cursor.execute(_HOLDER, [self._key]).fetchone()
        return row[0] if row else None

    def evict(self, holder: str) -> None:
        """End each session of that process that holds any lock. The process reconnects if it is alive."""
        # If the process uses another database role, this is not permitted, and idle timeouts end the sessions.
        with suppress(ProgrammingError), connection.cursor() as cursor:
            cursor.execute(_EVICT, [holder])


class FileLock:
    """The leader's lock on SQLite. A process is known by the inode of the file that it has locked."""

    def __init__(self) -> None:
        self._path = settings.DATA_DIR / "locks" / "leader"
        self._file: IO[str] | None = None
        self._is_held = False

    def acquire(self) -> bool:
        if self._file is None or str(os.fstat(self._file.fileno()).st_ino) != self.holder():
            if self._file:
                self._file.close()
            self._file = None
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("a")
        self._is_held = False
        with suppress(BlockingIOError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._is_held = True
        return self._is_held

    def holder(self) -> str | None:
        with suppress(FileNotFoundError):
            return str(self._path.stat().st_ino)
        return None

    def evict(self, holder: str) -> None:
        """Delete the file, so that the holder's lock on it no longer counts."""
        if not self._is_held and holder == self.holder():
            self._path.unlink(missing_ok=True)
