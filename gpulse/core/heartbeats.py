"""gpulse's own health: heartbeats of its parts, and counters."""

from datetime import UTC, datetime, timedelta

from django.db import Error as DatabaseError
from django.db import connection
from django.db.models import F

from gpulse.core.models import Counter, Heartbeat

EVALUATION = "evaluation"
MAX_PAUSE = timedelta(seconds=15)
MAX_PAUSE_AFTER_FAILURE = timedelta(seconds=2)  # a pause that is known to have been a failure, and not just slow work

# Written out, since the ORM takes ten times as long to build these as the database does to run them, every second.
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
    adapt = connection.ops.adapt_datetimefield_value
    longest = MAX_PAUSE_AFTER_FAILURE if name in _interrupted else MAX_PAUSE
    try:
        with connection.cursor() as cursor:
            cursor.execute(_BEAT, {"name": name, "now": adapt(now), "pause": adapt(now - longest)})
    except DatabaseError:
        record_interruption(name)
        raise
    _interrupted.discard(name)
    _local_beats[name] = now


def record_interruption(name: str) -> None:
    """This process failed at that work, or has just started. Unless another kept it going, its `since` starts anew."""
    _interrupted.add(name)


def last_local_beat(name: str) -> datetime | None:
    """The last beat that this process gave."""
    return _local_beats.get(name)


def last_beat(name: str) -> datetime | None:
    with connection.cursor() as cursor:
        row = cursor.execute(_LAST_BEAT, [name]).fetchone()
    return row[0].replace(tzinfo=UTC) if row else None


def is_recent(beat_at: datetime | None, now: datetime, within: timedelta = MAX_PAUSE) -> bool:
    """Whether a beat vouches for the present. One dated in the future, by a clock since set back, does not."""
    return beat_at is not None and abs(now - beat_at) <= within


def increment_counter(name: str, amount: int = 1) -> None:
    Counter.objects.bulk_create([Counter(name=name)], ignore_conflicts=True)
    Counter.objects.filter(name=name).update(value=F("value") + amount)


def read_counters(prefix: str) -> dict[str, int]:
    rows = Counter.objects.filter(name__startswith=prefix).order_by("name")
    return {row.name.removeprefix(prefix): row.value for row in rows}
