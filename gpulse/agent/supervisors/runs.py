"""Models a run: one life of a container or systemd unit, from its start to its exit.

The Docker and systemd sources write runs from their own threads, and each scan reads them.
"""

import logging
import threading
import time
from collections.abc import Iterable
from functools import cached_property
from typing import Literal, Protocol

from pydantic import BaseModel

from gpulse.agent.engines.cgroup import OOM_EVIDENCE_SECONDS
from gpulse.agent.supervisors.output import RunOutput
from gpulse.common.redaction import mask_text
from gpulse.protocol.report import Engine, Route, SupervisorStatus

logger = logging.getLogger(__name__)

Supervisor = Literal["docker", "systemd"]
# An engine can appear to serve for this long after a fatal OOM kill: requests in flight finish, and the throughput line
# sums up the previous ten seconds.
_SURVIVAL_SECONDS = 20
_STOP_SECONDS = 600


class SupervisedRun(BaseModel):
    """One run of a container or unit. It is saved in the state directory, so field names are fixed."""

    id: str
    supervisor: Supervisor
    owner: str  # the container's id or the unit's name
    name: str
    started_at: float
    pid: int | None = None
    image: str | None = None
    memory_limit_bytes: int | None = None
    published: dict[int, list[Route]] = {}  # by container port
    has_tty: bool = False
    engine: Engine | None = None  # the engine, as far as the run's command line describes it
    is_relay: bool = False  # a unit that only runs `docker run`, so the engine is not one of its processes

    oom_times: list[float] = []
    stop_asked_at: float | None = None
    saw_end: bool = False  # False if the exit was discovered later, so a stop request may have been missed
    ended_at: float | None = None
    exit_code: int | None = None

    is_listed: bool = False  # the run's engine has appeared in a report, with the run's id as its id
    # True if the run needs no exit event of its own: its engine's process is tracked, or its exit was reported.
    is_claimed: bool = False

    @cached_property
    def output(self) -> RunOutput:
        return RunOutput()

    def note_oom(self, at: float) -> None:
        self.oom_times = [*self.oom_times, at][-20:]

    @property
    def was_stopped(self) -> bool | None:
        if self.ended_at is not None and self.stop_asked_at is not None:
            return self.ended_at - self.stop_asked_at <= _STOP_SECONDS
        return False if self.saw_end else None

    def fatal_ooms(self, end: float) -> int:
        """Count the OOM kills that may have caused the exit at `end`.

        The victim can be any process in the run, so a kill after which the engine kept serving does not count.
        """
        earliest = max(end - OOM_EVIDENCE_SECONDS, (self.output.served_at or 0) - _SURVIVAL_SECONDS)
        return 0 if self.was_stopped else sum(at >= earliest for at in self.oom_times)


class RunRegistry:
    """The runs and event cursors that the Docker and systemd sources share.

    Hold `lock` while changing them, but never while waiting for Docker or the journal.
    """

    def __init__(self, runs: Iterable[SupervisedRun] = (), cursors: dict[str, int] | None = None) -> None:
        self.lock = threading.RLock()
        self.runs = {run.id: run for run in runs}
        # By source: the time up to which its events have been applied, in nanoseconds.
        self.cursors = dict(cursors or {})

    def cursor(self, source: str) -> int:
        with self.lock:
            return self.cursors.setdefault(source, time.time_ns())

    def advance(self, source: str, to_ns: int) -> None:
        with self.lock:
            self.cursors[source] = max(self.cursor(source), to_ns)

    def of(self, owner: str) -> list[SupervisedRun]:
        """Return the runs of one container or unit, oldest first."""
        with self.lock:
            return sorted((run for run in self.runs.values() if run.owner == owner), key=lambda run: run.started_at)


class SourceHealth:
    """Whether Docker or a unit's journal can be read. Each change is logged once."""

    def __init__(self, supervisor: Supervisor, name: str) -> None:
        self.status = SupervisorStatus(supervisor=supervisor, name=name)
        self.is_known = threading.Event()

    def note(self, problem: str | None) -> None:
        """Record why the source cannot be read, or None if it can."""
        detail, name = problem and mask_text(problem), self.status.name
        if detail and self.status.readable is not False:
            logger.warning("Cannot read %s: %s. Reporting continues without it", name, detail)
        elif not detail and self.status.readable is False:
            logger.info("Reading %s again", name)
        self.status = SupervisorStatus(supervisor=self.status.supervisor, name=name, readable=not detail, detail=detail)
        self.is_known.set()


class RunSource(Protocol):
    health: SourceHealth

    def follow_output(self, run: SupervisedRun) -> None:
        """Start reading the output of a run that holds an engine. This may be called with another source's run."""

    def close(self) -> None: ...
