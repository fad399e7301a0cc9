"""Joins what supervisors say to the engines that the agent sees, so that each exit is reported once, by either."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel

from gpulse.agent.engines.launch import ObservedEngine
from gpulse.agent.engines.network import MAX_ROUTES
from gpulse.agent.state import SavedRecord
from gpulse.agent.supervisors.docker import DockerSource
from gpulse.agent.supervisors.lineage import ProcessLineage
from gpulse.agent.supervisors.runs import RunRegistry, RunSource, SupervisedRun
from gpulse.agent.supervisors.systemd import SystemdSource
from gpulse.protocol.report import Engine, EngineExitEvent, Event, LaunchFacts, SupervisorStatus

# A container's end can follow its engine's by the time that the driver takes to free the cards.
EXIT_WAIT_SECONDS = 15
# Docker's `oom` can follow its `die`, and a unit's last lines can follow its end.
SETTLE_SECONDS = 0.5
_FIRST_RESPONSE_SECONDS = 2
_KEPT_SECONDS = 300
_STALE_AFTER_SECONDS = 24 * 3600
_MAX_REMEMBERED = 200


class _PendingExit(BaseModel):
    event: EngineExitEvent
    trace: ProcessLineage


class _SavedRuns(BaseModel):
    boot_id: str | None
    hour: int
    runs: list[SupervisedRun] = []
    cursors: dict[str, int] = {}
    waiting: list[_PendingExit] = []
    departed: list[ProcessLineage] = []


class Supervision:
    def __init__(
        self,
        docker_host: str | None,
        units: Sequence[str],
        boot_id: str | None,
        path: Path | None,
        emit: Callable[[Event], None],
    ) -> None:
        self._emit = emit
        self._boot_id = boot_id
        self._file = SavedRecord(path, _SavedRuns)
        saved = self._file.load()
        if not saved or saved.boot_id != boot_id or time.time() - saved.hour * 3600 > _STALE_AFTER_SECONDS:
            saved = _SavedRuns(boot_id=boot_id, hour=0)
        watched = {"docker": bool(docker_host), "systemd": bool(units)}
        self._book = RunRegistry(
            [_copy_without_output(run) for run in saved.runs if watched[run.supervisor]], saved.cursors
        )
        self._waiting, self._departed = list(saved.waiting), list(saved.departed)
        self._shared: set[str] = set()  # runs that have had two engines at once, whose lines cannot be told apart
        self._last_engines: dict[str, Engine] = {}  # by owner
        self._noticed: dict[str, float] = {}  # when each run's end came to our notice
        self._sources: list[RunSource] = [SystemdSource(unit, self._book) for unit in dict.fromkeys(units)]
        if docker_host:
            self._sources.append(DockerSource(docker_host, self._book))
        deadline = time.monotonic() + _FIRST_RESPONSE_SECONDS
        for source in self._sources:
            source.standing.is_known.wait(max(0, deadline - time.monotonic()))

    @property
    def statuses(self) -> list[SupervisorStatus]:
        return [source.standing.status for source in self._sources]

    def listed_id(self, trace: ProcessLineage) -> str | None:
        """The id under which a process that has only now appeared is already in reports."""
        with self._book.lock:
            for run in trace.runs_among(self._book.runs.values()):
                if run.is_listed and not run.is_claimed:
                    run.is_claimed = True
                    return run.id
        return None

    def note_exit(self, event: EngineExitEvent, trace: ProcessLineage) -> None:
        self._waiting.append(_PendingExit(event=event, trace=trace))

    def observe(self, seen: Sequence[ObservedEngine]) -> list[ObservedEngine]:
        """The engines that were seen, and those known only to a supervisor. Emits the exits that are ready."""
        with self._book.lock:
            traces = [one.trace for one in seen if one.trace]
            self._claim([*traces, *(exit.trace for exit in self._waiting), *self._departed])
            counts = Counter(run.id for trace in traces if (run := self._run_of(trace)))
            self._shared = (self._shared & self._book.runs.keys()) | {key for key in counts if counts[key] > 1}
            ending = self._ending()
        self._let_settle(ending)
        with self._book.lock:
            now = time.time()
            engines = [self._with_run(one) for one in seen]
            self._waiting = [exit for exit in self._waiting if not self._release(exit, now)]
            # An engine that left the reports before its exit came would be taken for one that ended unexplained.
            engines += [
                ObservedEngine(exit.event.engine.model_copy(update={"listening": False}), None)
                for exit in self._waiting
            ]
            for run in list(self._book.runs.values()):
                if unseen := self._follow_unseen(run, now):
                    engines.append(unseen)
            self._forget_old(now)
            saved = self._snapshot(now)
        self._file.save(saved)
        return engines

    def close(self) -> None:
        for source in self._sources:
            source.close()
        with self._book.lock:
            saved = self._snapshot(time.time())
        self._file.save(saved)

    def _run_of(self, trace: ProcessLineage) -> SupervisedRun | None:
        return next(iter(trace.runs_among(self._book.runs.values())), None)

    def _claim(self, traces: Iterable[ProcessLineage]) -> None:
        for trace in traces:
            for run in trace.runs_among(self._book.runs.values()):
                run.is_claimed = True
                self._want_output(run)

    def _want_output(self, run: SupervisedRun) -> None:
        for source in self._sources:
            source.follow_output(run)

    def _ending(self) -> list[SupervisedRun]:
        """The runs whose end is news, and is an engine's."""
        ended = [run for run in self._book.runs.values() if run.ended_at is not None and run.id not in self._noticed]
        self._noticed |= {run.id: time.time() for run in ended}
        awaited = [self._run_of(exit.trace) for exit in self._waiting]
        ending = [run for run in ended if any(run is one for one in awaited) or self._unseen_engine(run)]
        for run in ending:
            self._want_output(run)
        return ending

    def _let_settle(self, runs: Sequence[SupervisedRun]) -> None:
        """A short wait now saves a whole interval."""
        deadline = time.monotonic() + 2 * SETTLE_SECONDS
        while time.monotonic() < deadline and not all(self._is_settled(run, time.time()) for run in runs):
            time.sleep(0.02)

    def _is_settled(self, run: SupervisedRun, now: float) -> bool:
        if run.ended_at is None or run.id not in self._noticed:
            return False
        is_read = run.supervisor == "systemd" or run.output.is_complete
        return (is_read and now - run.ended_at >= SETTLE_SECONDS) or now - self._noticed[run.id] >= EXIT_WAIT_SECONDS

    def _with_run(self, seen: ObservedEngine) -> ObservedEngine:
        if not seen.trace or not (run := self._run_of(seen.trace)):
            return seen
        engine, facts = self._described(seen.engine, run), seen.facts
        lines = [] if run.id in self._shared else run.output.startup(engine.started_at).lines
        if lines and not (facts and facts.startup_lines):
            facts = (facts or LaunchFacts(engine_id=engine.id)).model_copy(update={"startup_lines": lines})
        return ObservedEngine(engine, facts)

    def _described(self, engine: Engine, run: SupervisedRun) -> Engine:
        # Without its userland proxy, Docker publishes ports in a way that /proc does not show.
        published = run.published.get(engine.port or 0, []) if engine.own_network else []
        routes = [*published, *(route for route in engine.routes if route not in published)][:MAX_ROUTES]
        version = engine.version or (None if run.id in self._shared else run.output.startup(engine.started_at).version)
        engine = engine.model_copy(update={"image": run.image, "routes": routes, "version": version})
        self._last_engines[run.owner] = engine
        return engine

    def _release(self, exit: _PendingExit, now: float) -> bool:
        event, run = exit.event, self._run_of(exit.trace)
        if run is not None:
            is_overdue = run.ended_at is None and now - event.at >= EXIT_WAIT_SECONDS
            if not (is_overdue or self._is_settled(run, now)):
                return False
            engine = self._described(event.engine, run)
            lines = [] if run.id in self._shared else run.output.finish(engine.started_at)
            event = _with_supervisor_evidence(event.model_copy(update={"engine": engine}), run, lines)
            if run.ended_at is None:
                run.oom_times = []
        else:  # its supervisor may yet tell of the same exit
            self._departed = [*self._departed, exit.trace][-_MAX_REMEMBERED:]
        self._emit(event)
        return True

    def _unseen_engine(self, run: SupervisedRun) -> Engine | None:
        if run.is_claimed or run.is_relay:
            return None
        last, engine = self._last_engines.get(run.owner), run.engine
        if last and run.exit_code and not run.was_stopped and not (engine and engine.routes):
            # Its command does not say what it starts, or where that listens, but an earlier launch did.
            fresh = {"id": run.id, "pid": run.pid or 0, "started_at": run.started_at, "listening": None}
            engine = engine if engine and engine.flags_complete else last.model_copy(update=fresh)
            return engine.model_copy(update={"routes": last.routes})
        return engine

    def _follow_unseen(self, run: SupervisedRun, now: float) -> ObservedEngine | None:
        if not (engine := self._unseen_engine(run)):
            return None
        startup = run.output.startup()
        known = {"version": startup.version or engine.version, "listening": startup.is_ready}
        engine = self._last_engines[run.owner] = engine.model_copy(update=known)
        if not self._is_settled(run, now):
            run.is_listed = True
            return ObservedEngine(
                engine, LaunchFacts(engine_id=run.id, startup_lines=startup.lines) if startup.lines else None
            )
        run.is_claimed = True
        event = EngineExitEvent(id=f"exit:{run.id}", at=run.ended_at or now, engine=engine, was_ready=startup.is_ready)
        self._emit(_with_supervisor_evidence(event, run, run.output.finish()))
        return None

    def _forget_old(self, now: float) -> None:
        for position, (run_id, at) in enumerate(reversed(list(self._noticed.items()))):
            is_old = now - at > _KEPT_SECONDS or (position >= _MAX_REMEMBERED and now - at > 2 * EXIT_WAIT_SECONDS)
            if is_old:
                del self._noticed[run_id]
                self._book.runs.pop(run_id, None)
        self._departed = [trace for trace in self._departed if now - trace.alive_at < _STALE_AFTER_SECONDS]
        self._last_engines = dict(list(self._last_engines.items())[-_MAX_REMEMBERED:])

    def _snapshot(self, now: float) -> _SavedRuns:
        return _SavedRuns(
            boot_id=self._boot_id,
            hour=int(now // 3600),
            runs=list(map(_copy_without_output, self._book.runs.values())),
            cursors=dict(self._book.cursors),
            waiting=list(self._waiting),
            departed=list(self._departed),
        )


def _copy_without_output(run: SupervisedRun) -> SupervisedRun:
    """Without its output, which is read again after a restart."""
    return SupervisedRun(**{name: getattr(run, name) for name in SupervisedRun.model_fields})


def _with_supervisor_evidence(event: EngineExitEvent, run: SupervisedRun, lines: list[str]) -> EngineExitEvent:
    kills = run.fatal_ooms(min(event.at, run.ended_at or event.at))
    word = {
        "supervisor": run.supervisor,
        "supervised_as": run.name,
        "exit_code": run.exit_code,
        "oom_killed": bool(kills) or (False if run.saw_end else None),
        "stopped_on_purpose": run.was_stopped,
        "cgroup_oom_kills": event.cgroup_oom_kills or kills or event.cgroup_oom_kills,
        "cgroup_memory_limit_bytes": event.cgroup_memory_limit_bytes or run.memory_limit_bytes,
        "log_lines": event.log_lines or lines,
    }
    return EngineExitEvent.model_validate(dict(event) | word)
