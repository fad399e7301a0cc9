"""Tracks engines from one scan to the next, attributes GPU processes to them, and emits an event for each exit."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from gpulse.agent.command_line import display_name
from gpulse.agent.engines.activity import ActivityTracker
from gpulse.agent.engines.cgroup import Cgroup
from gpulse.agent.engines.describe import describe_launch, relearn_secrets, with_network
from gpulse.agent.engines.launch import LaunchProcess, ObservedEngine, TrackedLaunch
from gpulse.agent.engines.network import ListenerCache
from gpulse.agent.engines.orphans import OrphanFinder, SurvivingProcess
from gpulse.agent.engines.process_trees import ProcessTreeFinder
from gpulse.agent.engines.runners import ENGINES_WITH_RUNNERS, RunnerWatcher
from gpulse.agent.engines.served_version import VersionLookup
from gpulse.agent.logs.matching import EngineIdentifiers
from gpulse.agent.logs.runner_crashes import LoggedCrash
from gpulse.agent.logs.watcher import LogWatcher
from gpulse.agent.oom_kills import KernelOomKill, OomKillWatcher
from gpulse.agent.process_owners import ProcessOwnerCache
from gpulse.agent.process_table import ProcessTable
from gpulse.agent.procfs import HostPaths, Process, ProcFs
from gpulse.agent.state import SavedRecord
from gpulse.agent.supervisors.process_ancestry import ProcessLineage
from gpulse.common.redaction import mask_text
from gpulse.diagnosis.launch.llama import LLAMA_ENGINES
from gpulse.protocol.activity import EngineActivity
from gpulse.protocol.report import Engine, EngineMemory, Event, Gpu, GpuProcess, LaunchFacts, OomKillEvent

if TYPE_CHECKING:
    from gpulse.agent.nccl.reader import RasReader
    from gpulse.agent.supervisors.supervision import Supervision

_SAVE_EVERY_SECONDS = 60
_STALE_AFTER_SECONDS = 24 * 3600
# Proxies that start a server for a request, and stop it when it is idle or another model is wanted.
_ON_DEMAND_PROXIES = ("llama-swap",)


class _SavedLaunches(BaseModel):
    boot_id: str | None
    at: float
    launches: list[TrackedLaunch]
    survivors: dict[int, SurvivingProcess]


@dataclass(frozen=True)
class EngineScan:
    engines: list[Engine]
    gpus: list[Gpu]
    facts: list[LaunchFacts]
    activity: list[EngineActivity]
    memory: list[EngineMemory]


class EngineTracker:
    """Keeps a `TrackedLaunch` for each running engine, and saves them so that they survive an agent restart."""

    def __init__(
        self,
        proc: ProcFs,
        roots: HostPaths,
        log_globs: Sequence[str],
        path: Path | None,
        emit: Callable[[Event], None],
        supervision: "Supervision | None" = None,
        ras: "RasReader | None" = None,
    ) -> None:
        self._proc = proc
        self._roots = roots
        self._emit = emit
        self._supervision = supervision
        self._table = ProcessTable(proc)
        self._finder = ProcessTreeFinder(self._table)
        self._oom_kills = OomKillWatcher(proc, roots.kmsg)
        self._logs = LogWatcher(log_globs, proc)
        self._launches: dict[str, TrackedLaunch] = {}
        self._listeners: dict[str, ListenerCache] = {}
        self._version_lookups: dict[str, VersionLookup] = defaultdict(VersionLookup)
        self._runners: dict[str, RunnerWatcher] = {}
        self._orphans = OrphanFinder(proc, self._table)
        self._activity = ActivityTracker(proc, ras)
        self.owners = ProcessOwnerCache(proc)
        self._file = SavedRecord(path, _SavedLaunches)
        self._saved_summary: object = []
        self._saved_at = self._observed_at = time.time()
        self._restore()
        self._known_kills = {kill for kill in self._oom_kills.kills if kill.at <= self._observed_at}

    @property
    def processes(self) -> Mapping[int, Process]:
        return self._table.processes

    def observe(self, gpus: Sequence[Gpu]) -> EngineScan:
        """Scan the node's processes and logs, and return the engines and the GPUs with their processes identified."""
        now = time.time()
        on_gpus = {process.pid for gpu in gpus for process in gpu.processes or ()}
        self._table.scan(on_gpus.union(self._orphans.survivors, *(launch.living for launch in self._launches.values())))
        self.owners.note_slurm_steps(filter(None, map(self._table.processes.get, self._table.changed)))
        # Read the kernel log after the scan, so that it already has the kill of any process that the scan found gone.
        for event in self._oom_kills.new_events(now):
            self._emit(self._with_owner(event))
        # Find new kills by comparing with the known ones, not by timestamp, because the clock can jump.
        kills = [kill for kill in self._oom_kills.kills if kill not in self._known_kills]
        self._known_kills = set(self._oom_kills.kills)
        ended = [launch for launch in self._launches.values() if not self._is_running(launch)]
        for launch in ended:
            del self._launches[launch.engine.id]
            self._listeners.pop(launch.engine.id, None)
            self._version_lookups.pop(launch.engine.id, None)
            self._runners.pop(launch.engine.id, None)
            self._orphans.note_end(launch)
            self._note_evidence(launch, set(), kills, now)
        self._discover(now)
        self._update_launches(kills, now)
        self._logs.update(
            [self._identifiers(launch) for launch in self._launches.values()], list(map(self._identifiers, ended))
        )
        for launch in [*ended, *self._launches.values()]:
            launch.note_logged_version(self._logs.version(launch.engine.id))
        for launch in ended:
            exit_event = launch.exit_event(*self._logs.finish(launch.engine.id), now)
            if self._supervision and launch.trace:
                self._supervision.note_exit(exit_event, launch.trace)
            else:
                self._emit(exit_event)
        self._report_runner_crashes(now)
        identified_gpus = self._identify_processes(gpus, now)
        self.owners.remember(identified_gpus, now)
        for launch in self._launches.values():
            self._look_up_version(launch)
            launch.note_gpus(identified_gpus)
            launch.model_files.refresh(self._proc, self._table.processes[launch.engine.pid], launch.engine, now)
        self._observed_at = now
        self._save_if_due(now)
        engines = [
            ObservedEngine(
                launch.engine,
                launch.facts(self._logs.startup_lines(engine_id)),
                launch.trace,
                self._logs.compile_line(engine_id),
            )
            for engine_id, launch in self._launches.items()
        ]
        if self._supervision:
            engines = self._supervision.observe(engines)
        facts = [observed.facts for observed in engines if observed.facts]
        activity = self._activity.observe(engines, self._launches, self._table.processes, identified_gpus, now)
        memory = [found for launch in self._launches.values() if (found := launch.host_memory(self._proc))]
        return EngineScan([observed.engine for observed in engines], identified_gpus, facts, activity, memory)

    def close(self) -> None:
        self._save()
        self._logs.close()
        self._oom_kills.close()

    def _with_owner(self, event: OomKillEvent) -> OomKillEvent:
        if event.owner is None:
            return event
        owner = self.owners.complete(event.owner)
        for engine_id, launch in self._launches.items():
            if owner.pid in launch.members:  # including processes that use no GPU, such as the API server
                owner = owner.model_copy(update={"engine_id": engine_id})
        return event.model_copy(update={"owner": owner})

    def _is_running(self, launch: TrackedLaunch) -> bool:
        anchor = self._table.processes.get(launch.anchor_pid)
        return bool(anchor and anchor.start_ticks == launch.anchor_ticks and launch.engine.pid in self._table.processes)

    def _discover(self, now: float) -> None:
        self._orphans.forget_exited()
        claimed = {*self._orphans.survivors, *(launch.engine.pid for launch in self._launches.values())}
        for tree in self._finder.find(claimed):
            engine = describe_launch(self._proc, tree)
            # Skip a process that exited while it was being read, because its description may be incomplete.
            if self._proc.is_alive(tree.anchor.pid, tree.anchor.start_ticks):
                lineage = ProcessLineage.of(self._proc, self._table, engine, now) if self._supervision else None
                if self._supervision and lineage and (listed := self._supervision.listed_id(lineage)):
                    engine = engine.model_copy(update={"id": listed})
                self._launches[engine.id] = TrackedLaunch(
                    trace=lineage,
                    is_on_demand=engine.kind in LLAMA_ENGINES
                    and any(parent.command in _ON_DEMAND_PROXIES for parent in self._table.ancestors(engine.pid)),
                    engine=engine,
                    anchor_pid=tree.anchor.pid,
                    anchor_ticks=tree.anchor.start_ticks,
                    cgroup=Cgroup.of(self._proc, self._roots.cgroup, engine.pid),
                )

    def _update_launches(self, kills: Sequence[KernelOomKill], now: float) -> None:
        roots = {launch.engine.pid for launch in self._launches.values()}
        ports = Counter(launch.engine.port for launch in self._launches.values())
        for launch in self._launches.values():
            pids = self._finder.members(launch.engine.pid, launch.anchor_pid, roots)
            # A worker whose parent has died still belongs to the engine, and may still hold GPU memory.
            pids |= {pid for pid in launch.living - roots if self._proc.is_alive(pid, launch.members[pid].start_ticks)}
            self._note_evidence(launch, pids & self._table.processes.keys(), kills, now)
            shares_port = ports[launch.engine.port] > 1
            cache = self._listeners.setdefault(launch.engine.id, ListenerCache(self._proc, launch.engine.pid))
            launch.engine = with_network(self._proc, self._table, launch.engine, pids, cache, shares_port)
            launch.was_ready = launch.was_ready or launch.engine.listening
            if self._supervision:
                launch.trace = launch.trace or ProcessLineage.of(self._proc, self._table, launch.engine, now)
                launch.trace.alive_at = now

    def _report_runner_crashes(self, now: float) -> None:
        for engine_id, launch in self._launches.items():
            # A server that is not listening any more is exiting, and its runners with it.
            if launch.engine.kind in ENGINES_WITH_RUNNERS and launch.engine.listening is not False:
                watcher = self._runners.setdefault(engine_id, RunnerWatcher(self._table, now))
                for event in watcher.crashes(launch, partial(self._logged_crashes, launch, now), now):
                    self._emit(event)

    def _logged_crashes(self, launch: TrackedLaunch, now: float, expects_one: bool) -> list[LoggedCrash]:
        in_files = self._logs.take_runner_crashes(launch.engine.id, expects_one, now)
        supervised = self._supervision and launch.trace and self._supervision.output_of(launch.trace)
        in_output = supervised.take_runner_crashes(launch.engine.kind, expects_one, now) if supervised else []
        return in_output if in_files is None else in_files

    def _look_up_version(self, launch: TrackedLaunch) -> None:
        engine = launch.engine
        if not engine.version and (version := self._version_lookups[engine.id].poll(engine)):
            launch.engine = engine.model_copy(update={"version": version})

    def _note_evidence(self, launch: TrackedLaunch, pids: set[int], kills: Sequence[KernelOomKill], now: float) -> None:
        alive = {}
        for pid in pids:
            known, ticks = launch.members.get(pid), self._table.processes[pid].start_ticks
            same = known and known.start_ticks == ticks and known.gone_at is None
            alive[pid] = member = (
                known if known and same else LaunchProcess(start_ticks=ticks, inner_pid=self._proc.inner_pid(pid))
            )
            process = self._table.processes[pid]
            if not (process.forked and process.parent in pids):
                member.inherited_bytes = 0
            elif not same:
                member.inherited_bytes = min(self._proc.anonymous_bytes(owner) or 0 for owner in (pid, process.parent))
        if launch.engine.kind in ENGINES_WITH_RUNNERS:
            launch.note_children(self._proc.child_page_faults(launch.engine.pid) if pids else None)
        lost_process = launch.note_members(alive, now) or launch.lost_child
        launch.note_kills(kills, now)
        if launch.cgroup:
            launch.cgroup.observe(self._table, launch.members.keys(), lost_process, kills, now)

    def _identifiers(self, launch: TrackedLaunch) -> EngineIdentifiers:
        return EngineIdentifiers(
            engine=launch.engine,
            anchor=(launch.anchor_pid, launch.anchor_ticks),
            pids=frozenset(launch.members),
            inner_pids=frozenset(member.inner_pid for member in launch.members.values()),
            saved_marks=launch.log_marks,
        )

    def _identify_processes(self, gpus: Sequence[Gpu], now: float) -> list[Gpu]:
        owners = {pid: launch.engine.id for launch in self._launches.values() for pid in launch.living}
        pids = {process.pid for gpu in gpus for process in gpu.processes or ()}
        orphaned = self._orphans.classify(pids - owners.keys(), now)
        details: dict[int, dict[str, Any]] = {}
        for pid in pids:
            if process := self._table.processes.get(pid):
                details[pid] = {
                    "name": mask_text(display_name(process)),
                    "user": self._proc.user(pid),
                    "container_id": self._proc.container_id(pid),
                    "slurm_job": self.owners.slurm_job(process),
                    "engine_id": owners.get(pid),
                    "orphaned": False if pid in owners else orphaned.get(pid),
                }

        def with_details(process: GpuProcess) -> GpuProcess:
            return replace(process, **details.get(process.pid, {}))

        return [replace(gpu, processes=gpu.processes and list(map(with_details, gpu.processes))) for gpu in gpus]

    def _restore(self) -> None:
        saved = self._file.load()
        if saved is None or time.time() - saved.at > _STALE_AFTER_SECONDS:
            return
        saved = saved.model_copy(deep=True)
        if saved.boot_id == self._proc.boot_id:
            self._orphans.survivors, self._observed_at = saved.survivors, saved.at
        else:
            for launch in saved.launches:  # after a reboot, the saved pids and cgroup belong to other processes
                launch.anchor_ticks, launch.members, launch.cgroup, launch.trace = -1, {}, None, None
        self._launches = {launch.engine.id: launch for launch in saved.launches}
        for launch in saved.launches:
            if self._proc.is_alive(launch.anchor_pid, launch.anchor_ticks):
                relearn_secrets(self._proc, launch.engine)
        self._saved_summary = None

    def _save_if_due(self, now: float) -> None:
        summary = [
            (launch.engine, launch.living, launch.was_ready, set(launch.cards), len(self._logs.marks(engine_id)))
            for engine_id, launch in self._launches.items()
        ]
        if summary != self._saved_summary or (summary and now - self._saved_at > _SAVE_EVERY_SECONDS):
            self._saved_summary, self._saved_at = summary, now
            self._save()

    def _save(self) -> None:
        launches = [
            launch.model_copy(update={"log_marks": self._logs.marks(engine_id) or launch.log_marks}, deep=True)
            for engine_id, launch in self._launches.items()
        ]
        boot_id, survivors = self._proc.boot_id, dict(self._orphans.survivors)
        self._file.save(_SavedLaunches(boot_id=boot_id, at=self._observed_at, launches=launches, survivors=survivors))
