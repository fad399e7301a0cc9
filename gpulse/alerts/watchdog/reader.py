"""Caches the receivers and the last evaluation time. It runs in its own thread, since a database read may hang."""

import time
from contextlib import suppress
from datetime import timedelta

from cryptography.fernet import InvalidToken
from django.db import Error as DatabaseError
from django.db import connection
from django.utils import timezone

from gpulse.alerts.models import Incident, Receiver
from gpulse.alerts.settings import AlertSettings
from gpulse.alerts.silences import active_silences, silence_for
from gpulse.alerts.watchdog.notices import RULE
from gpulse.alerts.watchdog.records import KnownReceiver, LastKnown
from gpulse.alerts.watchdog.stores import WatchdogStore
from gpulse.core import heartbeats
from gpulse.core.secrets import decrypt

_MAX_READ_SECONDS = 5
# How far the evaluation time in Redis may lag. Each write to Redis is also a write to its append-only file.
_MAX_REDIS_LAG = timedelta(seconds=20)


class LastKnownReader:
    def __init__(self, file: WatchdogStore, redis: WatchdogStore | None) -> None:
        self._file, self._redis = file, redis
        self._in_file = file.read(LastKnown)
        self.last_known = (redis and redis.read(LastKnown)) or self._in_file or LastKnown()
        self._has_read = False
        self._reading_since: float | None = None

    @property
    def is_database_up(self) -> bool:
        since = self._reading_since
        return self._has_read and (since is None or time.monotonic() - since < _MAX_READ_SECONDS)

    def read_last_known(self) -> None:
        self._reading_since = time.monotonic()
        try:
            self.last_known, self._has_read = _from_database(), True
        except DatabaseError:
            self._has_read = False
            connection.close()
            # If only this process is cut off from the database, other processes' reads show that evaluation goes on.
            self.last_known = (self._redis and self._redis.read(LastKnown)) or self.last_known
        finally:
            self._reading_since = None
        if self._redis and self._has_read and _is_outdated(self._redis.read(LastKnown), self.last_known):
            self._redis.write(self.last_known)
        lasting = self.last_known.model_copy(update={"evaluated_at": None})
        if lasting != self._in_file and self._file.write(lasting):
            self._in_file = lasting


def _is_outdated(copy: LastKnown | None, current: LastKnown) -> bool:
    if copy and current.evaluated_at and heartbeats.is_recent(copy.evaluated_at, current.evaluated_at, _MAX_REDIS_LAG):
        copy.evaluated_at = current.evaluated_at
    return copy != current


def _from_database() -> LastKnown:
    receivers = []
    for row in Receiver.objects.all():
        with suppress(InvalidToken, ValueError):  # the Receivers page says that its settings cannot be read
            receiver = KnownReceiver(name=row.name, kind=row.kind, target_json=decrypt(row.encrypted_target))
            if row.takes_incidents and receiver.target:
                receivers.append(receiver)
    silence = silence_for(Incident(rule=RULE), active_silences(timezone.now(), AlertSettings.load()))
    return LastKnown(
        receivers=receivers,
        silenced_until=silence.until if silence else None,
        evaluated_at=heartbeats.last_beat(heartbeats.EVALUATION),
    )
