"""A run is one life of a container or a unit, from a start to its end. Sources write runs, and readings take them."""

import logging
import threading
import time
from collections.abc import Iterable
from functools import cached_property
from typing import Literal, Protocol

from pydantic import BaseModel

from gpulse.agent.engines.cgroup import OOM_EVIDENCE_SECONDS
from gpulse.agent.supervisors.output import RunOutput
from gpulse.diagnosis.launch_redaction import mask_text
from gpulse.protocol.report import Engine, Route, SupervisorStatus

logger = logging.getLogger(__name__)

Supervisor = Literal["docker", "systemd"]
# Requests in flight, and the throughput line that sums up the last ten seconds, still follow a fatal kill.
_SURVIVAL_SECONDS = 20
_STOP_SECONDS = 600


class SupervisedRun(BaseModel):
    id: str
    supervisor: Supervisor
    owner: str  # the container's id or the unit's name
    name: str
    started_at: float
    pid: int | None = None
    image: str | None = None
    memory_limit_bytes: int | None = None
    published: dict[int, list[Route]] = {}  # by the port inside
    has_tty: bool = False
    engine: Engine | None = None  # as far as its command tells
    is_relay: bool = False  # a unit that only runs `docker run`, whose engine is not its own process

    oom_times: list[float] = []
    stop_asked_at: float | None = None
    saw_end: bool = False  # else the end was found afterwards, and a request to stop may have been missed
    ended_at: float | None = None
    exit_code: int | None = None

    is_listed: bool = False  # reports have had its engine, under the run's id
    is_claimed: bool = False  # an engine's process was seen in it, and that process's end is the exit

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
        """Any process in it may be the one killed, so a kill that the engine outlived does not count."""
        earliest = max(end - OOM_EVIDENCE_SECONDS, (self.output.served_at or 0) - _SURVIVAL_SECONDS)
        return 0 if self.was_stopped else sum(at >= earliest for at in self.oom_times)


class RunRegistry:
    """Hold `lock` to change a run or a cursor, and never across a request."""

    def __init__(self, runs: Iterable[SupervisedRun] = (), cursors: dict[str, int] | None = None) -> None:
        self.lock = threading.RLock()
        self.runs = {run.id: run for run in runs}
        self.cursors = dict(cursors or {})  # by source: up to when its events are in, in nanoseconds

    def cursor(self, source: str) -> int:
        with self.lock:
            return self.cursors.setdefault(source, time.time_ns())

    def advance(self, source: str, to_ns: int) -> None:
        with self.lock:
            self.cursors[source] = max(self.cursor(source), to_ns)

    def of(self, owner: str) -> list[SupervisedRun]:
        """Oldest first."""
        with self.lock:
            return sorted((run for run in self.runs.values() if run.owner == owner), key=lambda run: run.started_at)


class SourceHealth:
    """Whether a source can be read. Each change is logged once."""

    def __init__(self, supervisor: Supervisor, name: str) -> None:
        self.status = SupervisorStatus(supervisor=supervisor, name=name)
        self.is_known = threading.Event()

    def note(self, problem: str | None) -> None:
        detail, name = problem and mask_text(problem), self.status.name
        if detail and self.status.readable is not False:
            logger.warning("Cannot read %s: %s. Reports go on without it", name, detail)
        elif not detail and self.status.readable is False:
            logger.info("Reading %s again", name)
        self.status = SupervisorStatus(supervisor=self.status.supervisor, name=name, readable=not detail, detail=detail)
        self.is_known.set()


class RunSource(Protocol):
    standing: SourceHealth

    def follow_output(self, run: SupervisedRun) -> None:
        """An engine's process was found in this run, which may be another source's."""

    def close(self) -> None: ...
