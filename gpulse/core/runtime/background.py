"""Runs background work: periodic jobs in threads, and notifications on one event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from django.db import Error as DatabaseError
from django.db import InterfaceError, OperationalError, connection

from gpulse.core.db import outages

logger = logging.getLogger(__name__)
P = ParamSpec("P")
R = TypeVar("R")

_loop: asyncio.AbstractEventLoop | None = None
_loop_lock = threading.Lock()
# One thread, so that results are written in the order in which they were seen.
_database_thread = ThreadPoolExecutor(1, thread_name_prefix="database")
# Each lookup holds a thread for as long as a DNS server does not respond.
_RESOLVER_THREADS = 64
_OUTAGE_SECONDS = 60
_KEEP_CONNECTION_SECONDS = 30  # a job with a longer interval holds no database connection between its runs
_HUNG_SECONDS = 180  # longer than the deadline of a query
_STOP_SECONDS = 5


def submit(work: Coroutine[Any, Any, None]) -> Future[None]:
    """Start `work` on this process's outbound loop, and return at once."""
    global _loop
    with _loop_lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            _loop.set_default_executor(ThreadPoolExecutor(_RESOLVER_THREADS, thread_name_prefix="resolver"))
            threading.Thread(target=_loop.run_forever, name="outbound", daemon=True).start()
    future = asyncio.run_coroutine_threadsafe(work, _loop)
    future.add_done_callback(_log_failure)
    return future


def _log_failure(future: Future[None]) -> None:
    if not future.cancelled() and (error := future.exception()) and threading.main_thread().is_alive():
        logger.error("Background work failed", exc_info=error)


async def run_in_database_thread(function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Call `function` in the database thread, retrying through a short outage.

    A job whose result is never written stays claimed until its lease expires, so the retries are worth the wait.
    """

    def attempt() -> Awaitable[R]:
        try:
            return asyncio.wrap_future(_database_thread.submit(lambda: reconnecting(function, *args, **kwargs)))
        except RuntimeError:  # the process is exiting, so nothing can be recorded; the job's lease will expire
            raise asyncio.CancelledError from None

    give_up_at = time.monotonic() + _OUTAGE_SECONDS
    while time.monotonic() < give_up_at:
        with suppress(OperationalError, InterfaceError):
            return await attempt()
        await asyncio.sleep(1)
    return await attempt()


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
