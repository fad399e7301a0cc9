"""Heartbeats that record when each part of gpulse last did its work, and counters that are kept in the database."""

from datetime import UTC, datetime, timedelta

from django.db import Error as DatabaseError
from django.db import connection
from django.db.models import F

from gpulse.core.models import Counter, Heartbeat

EVALUATION = "evaluation"
MAX_PAUSE = timedelta(seconds=15)
# Replaces MAX_PAUSE after `record_interruption`, when the pause is known not to be just slow work.
MAX_PAUSE_AFTER_FAILURE = timedelta(seconds=2)

# These two queries are raw SQL because they run every second, and the ORM takes ten times as long to build them as the
# database takes to run them.
_BEAT = f"""
INSERT INTO {Heartbeat._meta.db_table} AS old (name, since, at) VALUES (%(name)s, %(now)s, %(now)s)
ON CONFLICT (name) DO UPDATE
SET since = CASE WHEN old.at < %(pause)s OR old.since > excluded.at THEN excluded.at ELSE old.since END,
    at = excluded.at
"""
_LAST_BEAT = f"SELECT at FROM {Heartbeat._meta.db_table} WHERE name = %s"
_local_beats: dict[str, datetime] = {}
_interrupted: set[str] = set()


def beat(name: str, now: datetime) -> None:
    """Record that the named work was done at `now`.

    A heartbeat's `since` is when the work began to run without a break. It is reset to `now` if the previous beat is
    too old.
    """
    adapt = connection.ops.adapt_datetimefield_value
    max_pause = MAX_PAUSE_AFTER_FAILURE if name in _interrupted else MAX_PAUSE
    try:
        with connection.cursor() as cursor:
            cursor.execute(_BEAT, {"name": name, "now": adapt(now), "pause": adapt(now - max_pause)})
    except DatabaseError:
        record_interruption(name)
        raise
    _interrupted.discard(name)
    _local_beats[name] = now


def record_interruption(name: str) -> None:
    """Record that this process has failed at the named work, or has just started.

    This process's next beat then resets the heartbeat's `since`, unless there was a beat within
    MAX_PAUSE_AFTER_FAILURE, as when another process kept the work going.
    """
    _interrupted.add(name)


def last_local_beat(name: str) -> datetime | None:
    """Return the time of the last beat that this process recorded."""
    return _local_beats.get(name)


def last_beat(name: str) -> datetime | None:
    with connection.cursor() as cursor:
        row = cursor.execute(_LAST_BEAT, [name]).fetchone()
    return row[0].replace(tzinfo=UTC) if row else None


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
