"""Heartbeats that record when each part of gpulse last did its work, and counters that are kept in the database.

A commit every second would write about a gigabyte a day. So a heartbeat's row is written only after a break and every
ten minutes, and the time of each beat goes in a register that needs no commit: an unlogged sequence on PostgreSQL, and
a file's modification time on SQLite. Read heartbeats through this module, since a row alone may be ten minutes old.
"""

import os
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from pathlib import Path

from django.db import Error as DatabaseError
from django.db import connection, transaction
from django.db.models import F

from gpulse.core.models import Counter, Heartbeat

EVALUATION = "evaluation"
CELERY_BEAT = "celery-beat"
MAX_PAUSE = timedelta(seconds=15)
# Replaces MAX_PAUSE after `record_interruption`, when the pause is known not to be just slow work.
MAX_PAUSE_AFTER_FAILURE = timedelta(seconds=2)

_ROW_INTERVAL = timedelta(minutes=10)
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_SEQUENCE_VALUE = "pg_sequence_last_value(to_regclass(quote_ident('heartbeat-' || name)))"
_interrupted: set[str] = set()
# A crash of PostgreSQL empties its registers. This process then goes by the values that it last wrote or read.
_last_values: dict[str, int] = {}


def beat(name: str, now: datetime) -> None:
    """Record that the named work was done at `now`.

    A heartbeat's `since` is when the work began to run without a break. It is reset to `now` if the previous beat is
    too old.
    """
    max_pause = MAX_PAUSE_AFTER_FAILURE if name in _interrupted else MAX_PAUSE
    try:
        # A transaction waits for SQLite's write lock, so the heartbeat stops while nothing else can be stored.
        with transaction.atomic(savepoint=False) if connection.vendor == "sqlite" else nullcontext():
            last, row_at = next(iter(_read(name)), (None, None))
            if last is None or last.at < now - max_pause or last.since > now:
                store(name, now, now)
            elif row_at and row_at <= now <= row_at + _ROW_INTERVAL:
                _write_register(name, now)
            else:
                store(name, last.since, now)
    except (DatabaseError, OSError):
        record_interruption(name)
        raise
    _interrupted.discard(name)


def store(name: str, since: datetime, at: datetime) -> None:
    """Write a heartbeat's row, and create its register if it has none."""
    # The register must not advance yet. A reader could pair it with the old row, and so miss a break.
    register = min(last_beat(name) or at, at)
    row = Heartbeat(name=name, since=since, at=at)
    with transaction.atomic(savepoint=False):  # the row's lock keeps two processes from both creating the register
        Heartbeat.objects.bulk_create(
            [row], update_conflicts=True, unique_fields=["name"], update_fields=["since", "at"]
        )
        _create_register(name)
    _write_register(name, register)


def record_interruption(name: str) -> None:
    """Record that this process has failed at the named work, or has just started.

    This process's next beat then resets the heartbeat's `since`, unless there was a beat within
    MAX_PAUSE_AFTER_FAILURE, as when another process kept the work going.
    """
    _interrupted.add(name)


def read_all() -> dict[str, Heartbeat]:
    return {heartbeat.name: heartbeat for heartbeat, _ in _read()}


def last_beat(name: str) -> datetime | None:
    return next((heartbeat.at for heartbeat, _ in _read(name)), None)


def _read(only: str | None = None) -> list[tuple[Heartbeat, datetime | None]]:
    """Return each heartbeat with the time in its row, or with None if its register is missing or empty."""
    is_postgresql = connection.vendor == "postgresql"
    # This is raw SQL because the ORM takes ten times as long to build the query as the database takes to run it.
    query = f"SELECT name, since, at, {_SEQUENCE_VALUE if is_postgresql else 'NULL'} FROM {Heartbeat._meta.db_table}"
    with connection.cursor() as cursor:
        rows = (cursor.execute(f"{query} WHERE name = %s", [only]) if only else cursor.execute(query)).fetchall()
    found = []
    for name, since, stored_at, sequence_value in rows:
        register = sequence_value if is_postgresql else _file_time(name)
        _last_values[name] = register or _last_values.get(name, 0)
        row_at, at = stored_at.replace(tzinfo=UTC), _EPOCH + _last_values[name] * _MICROSECOND
        if not row_at <= at <= row_at + _ROW_INTERVAL:  # the register is not this row's, as after a restore
            at = row_at
        found.append((Heartbeat(name=name, since=since.replace(tzinfo=UTC), at=at), row_at if register else None))
    return found


def _create_register(name: str) -> None:
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            unlogged = "UNLOGGED" if connection.get_database_version() >= (15,) else ""
            cursor.execute(f'CREATE {unlogged} SEQUENCE IF NOT EXISTS "heartbeat-{name}"')
    else:
        _register_file(name).parent.mkdir(exist_ok=True)
        _register_file(name).open("a").close()


def _write_register(name: str, at: datetime) -> None:
    microseconds = (at - _EPOCH) // _MICROSECOND
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("SELECT setval(%s, %s)", [f'"heartbeat-{name}"', microseconds])
    else:
        os.utime(_register_file(name), ns=(1000 * microseconds, 1000 * microseconds))
    _last_values[name] = microseconds


def _file_time(name: str) -> int | None:
    try:
        return _register_file(name).stat().st_mtime_ns // 1000
    except OSError:
        return None


def _register_file(name: str) -> Path:
    return Path(f"{connection.settings_dict['NAME']}-heartbeats", name)


def is_recent(beat_at: datetime | None, now: datetime, within: timedelta = MAX_PAUSE) -> bool:
    """Return whether a beat is no further than `within` from `now`, in either direction.

    A beat far in the future, recorded before the clock was set back, is therefore not recent.
    """
    return beat_at is not None and abs(now - beat_at) <= within


def increment_counter(name: str, amount: int = 1) -> None:
    Counter.objects.bulk_create([Counter(name=name)], ignore_conflicts=True)
    Counter.objects.filter(name=name).update(value=F("value") + amount)


def read_counters(prefix: str) -> dict[str, int]:
    """Return the counters whose names start with the prefix, keyed by the rest of the name."""
    rows = Counter.objects.filter(name__startswith=prefix).order_by("name")
    return {row.name.removeprefix(prefix): row.value for row in rows}
