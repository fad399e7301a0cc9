"""Caches the receivers and the last evaluation time. It runs in its own thread, since a database read may hang."""

import time
from contextlib import suppress

from cryptography.fernet import InvalidToken
from django.db import Error as DatabaseError
from django.db import connection
from django.utils import timezone

from gpulse.alerts.models import Incident, Receiver
from gpulse.alerts.settings import AlertSettings
from gpulse.alerts.silences import active_silences, silence_for
from gpulse.alerts.watchdog.notices import RULE
from gpulse.alerts.watchdog.records import KnownReceiver, LastKnown, RefreshRequest
from gpulse.alerts.watchdog.stores import WatchdogStore
from gpulse.core import heartbeats
from gpulse.core.secrets import decrypt

_MAX_READ_SECONDS = 5


class LastKnownReader:
    def __init__(self, file: WatchdogStore, redis: WatchdogStore | None) -> None:
        self._file, self._redis = file, redis
        self._in_file = file.read(LastKnown)
        self.last_known = (redis and redis.read(LastKnown)) or self._in_file or LastKnown()
        self._answered = redis.read(RefreshRequest) if redis else None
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
            if self._redis:
                self.last_known = self._redis.read(LastKnown) or self.last_known
                self._redis.write(RefreshRequest())
        finally:
            self._reading_since = None
        lasting = _without_time(self.last_known)
        if self._redis and self._has_read:
            self._share(self._redis, lasting)
        if lasting != self._in_file and self._file.write(lasting):
            self._in_file = lasting

    def _share(self, redis: WatchdogStore, lasting: LastKnown) -> None:
        """Update the copy in Redis. The evaluation time is written only on request, since Redis logs writes to disk."""
        request, copy = redis.read(RefreshRequest), redis.read(LastKnown)
        if request != self._answered:
            self._answered = request
            redis.write(self.last_known)
        elif copy is None or _without_time(copy) != lasting:
            redis.write(lasting)


def _without_time(known: LastKnown) -> LastKnown:
    return known.model_copy(update={"evaluated_at": None})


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
