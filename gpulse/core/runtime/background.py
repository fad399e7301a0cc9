"""Runs jobs periodically in background threads, and retries those that fail."""

import logging
import threading
import time
from collections.abc import Callable, Collection
from typing import ParamSpec, TypeVar

from django.db import Error as DatabaseError
from django.db import connection

from gpulse.core.db import outages

logger = logging.getLogger(__name__)
P = ParamSpec("P")
R = TypeVar("R")

_KEEP_CONNECTION_SECONDS = 30  # a job with a longer interval holds no database connection between its runs
_HUNG_SECONDS = 180  # longer than the deadline of a query
_STOP_SECONDS = 5


def reconnecting(function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Call `function` from a long-lived thread. After a database error the next call gets a new connection."""
    try:
        return function(*args, **kwargs)
    except DatabaseError as error:
        outages.record_failure(error)
        connection.close()
        raise


class RetriedJob:
    """A job that is called repeatedly. A failure is logged once, and not again while the same kind of error lasts."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self._failing_with: type[Exception] | None = None

    def attempt(self) -> bool:
        """Run the job once, and return whether it succeeded."""
        try:
            reconnecting(self._function)
        except Exception as error:
            if type(error) is not self._failing_with:
                logger.exception("%s failed, and will be tried again", self._function.__name__)
            self._failing_with = type(error)
        else:
            self._failing_with = None
        return self._failing_with is None


class PeriodicThread(threading.Thread):
    """Calls a function at once and then at a fixed interval, whether or not it fails.

    If `only_while` is given, a call that is due waits until that event is set. Such a job, a leader's, also rests for
    as long as it has computed. Otherwise passes that overran their interval would starve ingest, whose backlog would
    then make them slower still.
    """

    def __init__(
        self, function: Callable[[], object], every_seconds: float, only_while: threading.Event | None = None
    ) -> None:
        super().__init__(name=function.__name__, daemon=True)
        self.has_succeeded = False  # whether the last call did
        self._job, self._every_seconds, self._only_while = RetriedJob(function), every_seconds, only_while
        self._woken = threading.Event()
        self._is_stopping = False
        self._called_at: float | None = None

    def run(self) -> None:
        while not self._is_stopping:
            if self._only_while and not self._only_while.is_set():
                connection.close()
                self._only_while.wait(1)
                continue
            self._called_at = started = time.monotonic()
            cpu_started = time.thread_time()
            self.has_succeeded, self._called_at = self._job.attempt(), None
            rest_seconds = time.thread_time() - cpu_started if self._only_while else 0
            if self._every_seconds > _KEEP_CONNECTION_SECONDS:
                connection.close()
            self._woken.wait(max(started + self._every_seconds - time.monotonic(), rest_seconds))
            self._woken.clear()
        connection.close()

    @property
    def has_hung(self) -> bool:
        called_at = self._called_at
        return called_at is not None and time.monotonic() - called_at > self._every_seconds + _HUNG_SECONDS

    def run_now(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self.stop_all([self])

    @staticmethod
    def stop_all(threads: Collection["PeriodicThread"]) -> None:
        """Stop the threads, and wait a few seconds for the calls that are under way."""
        for thread in threads:
            thread._is_stopping = True
            thread._woken.set()
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
