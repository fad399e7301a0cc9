"""Detects steps (sudden jumps) of the server's clock, and corrects stored timestamps for them.

To "move" a timestamp is to add the step's offset to it, so that its age by the new clock is still right. If the clock
goes back an hour, an incident that opened 5 minutes ago is given an opening time one hour earlier.

A step is detected by comparing the clock with the stored time of the last rule evaluation, which works across a restart
too. A step forward looks the same as a period in which gpulse was not running, and is treated as one, unless it undoes
an earlier step back. `gpulse.alerts.evaluation.clock_steps` applies the correction to the tables.
"""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from django.db.models import DateTimeField, F, QuerySet
from django.utils import timezone

from gpulse.core import heartbeats
from gpulse.core.models import Heartbeat
from gpulse.core.timeseries.store import to_ms

TOLERANCE = timedelta(seconds=2)
_LAST_JUMP = "clock-jump"  # a Heartbeat row: the clock went from `since` to `at`
_MIN_JUMP = timedelta(minutes=1)
_MAX_REBOOT = timedelta(minutes=10)
_MIN_SUSPECT_JUMP = timedelta(days=7)
_RETENTION_PAUSE = timedelta(days=1)
_EARLIEST = datetime(1900, 1, 1, tzinfo=UTC)
_LATEST = datetime(9000, 1, 1, tzinfo=UTC)
_JSON_TIME = re.compile(r'(?<!\\)"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d))"')


@dataclass(frozen=True)
class ClockStep:
    """A correction that adds `offset` to each stored timestamp between `start` and `end`.

    The offset is negative if the clock went back.
    """

    offset: timedelta
    start: datetime = _EARLIEST
    end: datetime = _LATEST

    @property
    def undoes_last_jump(self) -> bool:
        return (self.start, self.end) != (_EARLIEST, _LATEST)

    def rows_with(self, rows: QuerySet[Any], column: str) -> QuerySet[Any]:
        """Return the rows whose timestamp in this column is between `start` and `end`, and so needs correcting."""
        return rows.filter(**{f"{column}__range": (self.start, self.end)})

    def move_columns(self, rows: QuerySet[Any]) -> None:
        """Add the offset to every DateTimeField of these rows, where its value is between `start` and `end`."""
        for field in rows.model._meta.concrete_fields:
            if isinstance(field, DateTimeField):
                self.rows_with(rows, field.name).update(**{field.name: F(field.name) + self.offset})

    def move_milliseconds(self, rows: QuerySet[Any], *columns: str) -> None:
        """Add the offset to columns that hold Unix time in milliseconds."""
        offset_ms, wanted = self.offset // timedelta(milliseconds=1), (to_ms(self.start), to_ms(self.end))
        for column in columns:
            rows.filter(**{f"{column}__range": wanted}).update(**{column: F(column) + offset_ms})

    def move_json(self, rows: QuerySet[Any], column: str) -> None:
        """Add the offset to the ISO 8601 timestamps in a column of JSON, or of JSON text.

        Call this inside a transaction, because it locks the rows.
        """
        for pk, value in list(rows.select_for_update(no_key=True).order_by("pk").values_list("pk", column)):
            text = value if isinstance(value, str) else json.dumps(value)
            if (moved := self.moved_json(text)) != text:
                rows.filter(pk=pk).update(**{column: moved if isinstance(value, str) else json.loads(moved)})

    def move_heartbeats(self) -> None:
        """Add the offset to the heartbeats. Call this last in its transaction, since a rollback does not undo it."""
        for heartbeat in heartbeats.read_all().values():
            heartbeats.store(heartbeat.name, self._moved(heartbeat.since), self._moved(heartbeat.at))

    def _moved(self, moment: datetime) -> datetime:
        return moment + self.offset if self.start <= moment <= self.end else moment

    def moved_json(self, text: str) -> str:
        """Return the JSON text with the offset added to each ISO 8601 timestamp between `start` and `end`.

        Only a string that consists of a timestamp alone is changed. A timestamp inside a longer string, such as a log
        line or a name, is left as it is.
        """
        return _JSON_TIME.sub(self._moved_string, text)

    def _moved_string(self, match: re.Match[str]) -> str:
        try:
            moment = datetime.fromisoformat(match[1])
        except ValueError:
            return match[0]
        return f'"{(moment + self.offset).isoformat()}"' if self.start <= moment <= self.end else match[0]


def stored_now(now: datetime) -> datetime:
    """Return the timestamp to store for something that happens at `now`.

    This is normally `now`. If the clock has gone back and evaluation has not yet corrected the stored timestamps, it is
    the time of the last evaluation, so that the coming correction is right for the new timestamp too.
    """
    evaluated_at = heartbeats.last_beat(heartbeats.EVALUATION)
    return evaluated_at if evaluated_at and evaluated_at - now > TOLERANCE else now


def retention_now() -> datetime:
    """Return the time from which retention counts back.

    If the clock jumps forward by more than a week, the time before the jump is used for a day, so that a wrong clock
    deletes nothing.
    """
    now, evaluated_at = timezone.now(), heartbeats.last_beat(heartbeats.EVALUATION)
    if evaluated_at and now - evaluated_at > _MIN_SUSPECT_JUMP:  # evaluation has not recorded this jump yet
        return evaluated_at
    last = Heartbeat.objects.filter(name=_LAST_JUMP, at__gt=now - _RETENTION_PAUSE).first()
    return min(last.since, now) if last and last.at - last.since > _MIN_SUSPECT_JUMP else now


def has_jumped(evaluated_at: datetime, now: datetime) -> bool:
    """Return whether the clock went back since `evaluated_at`, or further forward than a slow evaluation explains."""
    return not -TOLERANCE <= now - evaluated_at < _MIN_JUMP


def step_for(evaluated_at: datetime, now: datetime) -> ClockStep | None:
    """Return the correction that stored timestamps need after a jump of the clock, or None if they need none.

    If the jump undoes the previous jump, the correction covers only the timestamps that the wrong clock affected.
    """
    jump, last = now - evaluated_at, Heartbeat.objects.filter(name=_LAST_JUMP).first()
    last_jump = last.at - last.since if last else timedelta()
    if jump < timedelta():
        is_undone = last is not None and -jump <= last_jump + TOLERANCE
        # Times that were stored before the clock went forward are correct, and must not move.
        return ClockStep(jump, start=last.since + last_jump / 2) if last and is_undone else ClockStep(jump)
    if last_jump < timedelta() and timedelta() <= jump + last_jump <= _MAX_REBOOT:
        # Reports and probes that were stored since this jump are dated correctly, and must not move.
        return ClockStep(-last_jump, end=evaluated_at + jump / 2)
    return None


def record_jump(evaluated_at: datetime, now: datetime, step: ClockStep | None) -> None:
    """Remember a long jump, in case a later one undoes it. Call this after correcting the stored timestamps."""
    if abs(now - evaluated_at) < _MIN_JUMP:
        return
    if step and step.undoes_last_jump:
        Heartbeat.objects.filter(name=_LAST_JUMP).delete()
    else:
        Heartbeat.objects.update_or_create(name=_LAST_JUMP, defaults={"since": evaluated_at, "at": now})
