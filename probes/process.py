"""The server's end of the probe process: starts it on demand, hands it jobs, and records the events that it reports.

No thread waits for the probe process. Each exchange sends it the new calls, and gets back the events since the last.
"""

import itertools
import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Generic, Protocol, TypeVar

from django.db import InterfaceError, OperationalError
from django.utils import timezone

from gpulse.core import heartbeats
from probes.child.messages import Call, Calls, Event, Events, Lost

logger = logging.getLogger(__name__)

_START_SECONDS = 30
_REPLY_SECONDS = 10  # a probe process that takes longer to reply is hung or stopped
_STABLE_SECONDS = 60  # a probe process that ends sooner may be in a crash loop
_MAX_RETRY_SECONDS = 30
_CRASH_LOOP_RETRY_SECONDS = 7  # the delay after the third failure in a row
CRASH_LOOP = "probe-crash-loop"  # the heartbeat of a probe process's failures, from that one on
OUTAGE_SECONDS = 60  # how long events are kept while the database cannot store them


class Job(Protocol):
    def call(self) -> Call:
        """Return what the probe process must do for this job."""


J = TypeVar("J", bound=Job)


@contextmanager
def _logging_errors(message: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.exception(message)


class _Child:
    """One probe process, and the socket to it."""

    def __init__(self) -> None:
        self._socket, its_end = socket.socketpair()
        with its_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "probes.child"],
                stdin=its_end.fileno(),
                stdout=subprocess.DEVNULL,
                env={name: value for name, value in os.environ.items() if not name.startswith("GPULSE_")},
                process_group=0,  # Ctrl-C goes only to the parent, whose exit ends the child
            )
        self._socket.settimeout(_START_SECONDS)
        self._replies = self._socket.makefile("rb")
        self.started_at = time.monotonic()

    def exchange(self, calls: Calls) -> Events:
        self._socket.sendall(pickle.dumps(calls))
        events: Events = pickle.load(self._replies)
        self._socket.settimeout(_REPLY_SECONDS)
        return events

    def kill(self) -> None:
        self.process.kill()
        self._replies.close()
        self._socket.close()
        self.process.wait()


class _ProbeProcess:
    """Keeps a probe process running for as long as there are jobs, and passes each event to its job's runner."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: _Child | None = None
        self._numbers = itertools.count()
        self._in_flight: dict[int, tuple[JobRunner[Any], Job]] = {}
        self._retry_seconds = 0

    def exchange(self, runner: "JobRunner[Any]", jobs: Iterable[Job]) -> None:
        """Send the jobs to the probe process, and collect its events. This does nothing if the runner has no job."""
        numbered = {next(self._numbers): job for job in jobs}
        calls: Calls = {}
        for number, job in numbered.items():
            with _logging_errors("A call cannot be sent to the probe process"):
                calls[number] = pickle.dumps(job.call())
        with self._lock:
            if self._child and (status := self._child.process.poll()) is not None:
                self._give_up(f"exited with status {status}")
            self._in_flight |= {number: (runner, numbered[number]) for number in calls}
            if not any(owner is runner for owner, _ in self._in_flight.values()):
                return
            try:
                self._child = self._child or _Child()
                events = self._child.exchange(calls)
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                self._give_up(f"does not respond ({error})")
                return
            for number, event in events:
                owner, job = self._in_flight[number]
                if event is None:
                    del self._in_flight[number]
                    continue
                with _logging_errors("An event of the probe process cannot be read"):
                    owner.events.append((job, pickle.loads(event)))

    def _give_up(self, reason: str) -> None:
        """End the probe process, and report its jobs as lost. Their retries back off during a crash loop."""
        logger.warning("The probe process %s, and is being restarted", reason)
        if self._child and time.monotonic() - self._child.started_at > _STABLE_SECONDS:
            self._retry_seconds = 0
        now = timezone.now()
        for owner, job in self._in_flight.values():
            owner.events.append((job, Lost(now, now + timedelta(seconds=self._retry_seconds))))
        self._retry_seconds = min(2 * self._retry_seconds + 1, _MAX_RETRY_SECONDS)
        self._end_child()
        if self._retry_seconds >= _CRASH_LOOP_RETRY_SECONDS:
            heartbeats.beat(CRASH_LOOP, now)

    def stop(self) -> None:
        """End the probe process, and forget its jobs."""
        with self._lock:
            self._retry_seconds = 0
            self._end_child()

    def _end_child(self) -> None:
        if self._child:
            self._child.kill()
        self._child, self._in_flight = None, {}


PROBE_PROCESS = _ProbeProcess()


class JobRunner(Generic[J]):
    """Runs one kind of job in the probe process. `record` is given at most `batch_size` events at a time, in order."""

    def __init__(self, record: Callable[[Sequence[tuple[J, Event]]], None], batch_size: int = 1) -> None:
        self.events: deque[tuple[J, Event]] = deque()  # those not recorded yet
        self._record = record
        self._batch_size = batch_size
        self._lock = threading.Lock()
        self._failing_since: float | None = None

    def start(self, jobs: Sequence[J]) -> None:
        if jobs:
            PROBE_PROCESS.exchange(self, jobs)

    def record_events(self) -> None:
        """Record what the jobs have reported. During a short database outage, raise and keep the events for later."""
        PROBE_PROCESS.exchange(self, [])
        with self._lock:
            while batch := [self.events[index] for index in range(min(self._batch_size, len(self.events)))]:
                try:
                    self._record(batch)
                    self._failing_since = None
                except Exception as error:
                    if self._is_short_outage(error):
                        raise
                    logger.exception("%d results were not recorded, and their probes will be made again", len(batch))
                for _ in batch:
                    self.events.popleft()

    def _is_short_outage(self, error: Exception) -> bool:
        self._failing_since = self._failing_since or time.monotonic()
        is_outage = isinstance(error, OperationalError | InterfaceError)
        return is_outage and time.monotonic() - self._failing_since < OUTAGE_SECONDS
