"""Detects when rule evaluation stops and resumes, and tells the receivers.

Every server process runs a `Watchdog`, so that any surviving process can send the alert. The process that holds the
locks in `stores.py` does the sending, and records who was told. Any other process, or the same one after a restart,
carries on from that record.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import datetime, timedelta

from django.conf import settings
from django.db import Error as DatabaseError
from django.db import connection
from django.utils import timezone

from gpulse.alerts.watchdog import notices
from gpulse.alerts.watchdog.progress import MAX_STALL_SECONDS, EvaluationProgress
from gpulse.alerts.watchdog.reader import LastKnownReader
from gpulse.alerts.watchdog.records import EvaluationOutage, OutageLog
from gpulse.alerts.watchdog.sender import OutageSender
from gpulse.alerts.watchdog.stores import DatabaseStore, FileStore, RedisStore, WatchdogStore
from gpulse.core.db import outages
from gpulse.core.runtime.background import PeriodicThread

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 5
_RETENTION = timedelta(days=1)  # how long an ended outage is kept, and so how long its resolution is retried


class Watchdog:
    def __init__(self) -> None:
        self._file = FileStore()
        self._redis = RedisStore(settings.REDIS_URL) if settings.REDIS_URL else None
        self._database = DatabaseStore() if connection.vendor == "postgresql" else None
        self.reader = LastKnownReader(self._file, self._redis)
        self._progress, self._sender = EvaluationProgress(), OutageSender()
        self._log = self._file.read(OutageLog) or OutageLog()
        self._checked_at = time.monotonic()

    def start(self) -> None:
        with self._file.lock() as is_free:  # allocate the file now, since the disk may be full when it is needed
            if is_free and self._file.read(OutageLog) is None:
                self._file.write(self._log)
        PeriodicThread(self.reader.read_last_known, INTERVAL_SECONDS).start()
        PeriodicThread(self.check_evaluation, INTERVAL_SECONDS).start()

    def note_failed_start(self) -> None:
        """Note that the database was unreachable when this process started, so the outage began earlier."""
        self._progress.stalled_seconds = max(self._progress.stalled_seconds, MAX_STALL_SECONDS / 2)

    def check_evaluation(self) -> None:
        earlier, self._checked_at = self._checked_at, time.monotonic()
        self.step(timezone.now(), self._checked_at - earlier)

    def step(self, now: datetime, elapsed_seconds: float) -> None:
        self._progress.observe(self.reader.last_known.evaluated_at, elapsed_seconds)
        database = self._database if self.reader.is_database_up else None
        stores = [store for store in (self._file, self._redis, database) if store]
        self._merge_logs(stores, now)
        if not self._has_work(now):
            return
        with ExitStack() as locks:
            if all(locks.enter_context(store.lock()) for store in stores):
                self._merge_logs(stores, now)
                self._open_or_end(now)
                self._send(now)
                self._record_incidents()
                for store in stores:
                    store.write(self._log)

    def _merge_logs(self, stores: Sequence[WatchdogStore], now: datetime) -> None:
        ended = {key for key, outage in self._log.outages.items() if outage.ended_at}
        for store in stores:
            self._log.merge(store.read(OutageLog) or OutageLog())
        for key, outage in list(self._log.outages.items()):
            if outage.ended_at and now - outage.ended_at > _RETENTION:
                del self._log.outages[key]
            elif outage.ended_at and key not in ended:
                self._progress.stalled_seconds = 0  # another process saw the recovery first

    def _has_work(self, now: datetime) -> bool:
        has_changed = self._progress.is_steady if self._log.open else self._progress.is_stopped
        is_owed = any(self._sender.owed(outage, self.reader.last_known, now) for outage in self._log.outages.values())
        return has_changed or is_owed or bool(self._to_record())

    def _open_or_end(self, now: datetime) -> None:
        if self._progress.is_stopped and not self._log.open:
            began_at = now - timedelta(seconds=self._progress.stalled_seconds)
            outage = EvaluationOutage(cause=self._cause(), began_at=began_at, opened_at=now)
            self._log.outages[outage.key] = outage
            logger.error(notices.incident_of(outage).summary)
        for outage in self._log.open if self._progress.is_steady else ():
            outage.ended_at = max(now - timedelta(seconds=self._progress.steady_seconds), outage.opened_at)
            logger.warning(notices.incident_of(outage).resolution)

    def _cause(self) -> str:
        if outages.is_disk_full():
            return notices.DISK_FULL
        return notices.UNKNOWN if self.reader.is_database_up else notices.DATABASE_AWAY

    def _send(self, now: datetime) -> None:
        for outage in self._log.outages.values():
            if receivers := self._sender.owed(outage, self.reader.last_known, now):
                outage.tried |= receivers
                # Save before sending, so that the alert's key survives a crash during the send.
                self._save_outside_the_database()
                self._sender.send(outage, receivers, now)
                self._save_outside_the_database()

    def _save_outside_the_database(self) -> None:
        for store in filter(None, (self._file, self._redis)):
            store.write(self._log)

    def _to_record(self) -> list[EvaluationOutage]:
        ended = [outage for outage in self._log.outages.values() if outage.ended_at and not outage.is_recorded]
        return ended if self._progress.is_steady else []

    def _record_incidents(self) -> None:
        try:
            for outage in self._to_record():
                notices.record_incident(outage)
                outage.is_recorded = True
        except DatabaseError:
            connection.close()  # the next step tries again
