"""Locks between processes. The database or the kernel drops one when its holder dies, so none needs a lease."""

import fcntl
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.conf import settings
from django.db import connection

# A lock holder that freezes, or whose machine vanishes, never closes its connection and would keep the lock. So
# PostgreSQL is told to end the holder's session once it has been idle for 60 s.
_SET_IDLE_TIMEOUT = "set_config('idle_session_timeout', '60s', false)"
_TRY_LOCK = f"SELECT {_SET_IDLE_TIMEOUT} WHERE pg_try_advisory_lock(%s)"
_WAIT_FOR_LOCK = f"SELECT {_SET_IDLE_TIMEOUT}, pg_advisory_lock(%s)"
_UNLOCK = "SELECT set_config('idle_session_timeout', NULL, false), pg_advisory_unlock(%s)"


@contextmanager
def exclusive(name: str, *, wait: bool = False) -> Iterator[bool]:
    """Take a named lock among all the processes that share the database, and yield whether it was acquired."""
    if connection.vendor == "postgresql":
        with _advisory_lock(advisory_key(name), wait) as held:
            yield held
    else:
        with file_lock(settings.DATA_DIR / "locks" / name, wait=wait) as held:
            yield held


def advisory_key(name: str) -> int:
    return zlib.crc32(f"gpulse {name}".encode())


@contextmanager
def file_lock(path: Path, *, wait: bool = False) -> Iterator[bool]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:  # truncating the file would write to the disk each time
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            held = False
        else:
            held = True
        yield held


@contextmanager
def _advisory_lock(key: int, wait: bool) -> Iterator[bool]:
    with connection.cursor() as cursor:
        cursor.execute(_WAIT_FOR_LOCK if wait else _TRY_LOCK, [key])
        held, holder = cursor.fetchone() is not None, connection.connection
    try:
        yield held
    finally:
        # A closed connection has released the lock already.
        if held and connection.connection is holder and not holder.closed:
            with connection.cursor() as cursor:
                cursor.execute(_UNLOCK, [key])
