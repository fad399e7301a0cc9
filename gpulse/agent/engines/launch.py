"""The state that the agent keeps for each engine launch, from which it builds the exit event."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from gpulse.agent.engines.cgroup import OOM_EVIDENCE_SECONDS, Cgroup
from gpulse.agent.engines.model_files import ModelFiles
from gpulse.agent.logs.files import LogPosition
from gpulse.agent.oom_kills import KernelOomKill
from gpulse.agent.procfs import ProcFs
from gpulse.agent.supervisors.process_ancestry import ProcessLineage
from gpulse.diagnosis.logs.compile_lines import CompileLine
from gpulse.protocol.report import Engine, EngineExitEvent, EngineMemory, Gpu, GpuBeforeExit, LaunchFacts

_MAX_KERNEL_LINES = 20
_MAX_GPUS = 64


@dataclass(frozen=True)
class ObservedEngine:
    """One engine as found by a scan, with the `LaunchFacts` that explain its memory use."""

    engine: Engine
    facts: LaunchFacts | None
    lineage: ProcessLineage | None = None
    compile_line: CompileLine | None = None  # the latest in its log


class LaunchProcess(BaseModel):
    """One process of a launch. `inner_pid` is its pid inside its own PID namespace."""

    start_ticks: int
    inner_pid: int
    gone_at: float | None = None
    inherited_bytes: int = 0  # the anonymous memory that it shared with its parent when it was first seen


class TrackedLaunch(BaseModel):
    """A running launch. It is saved in the state directory, so field names are fixed."""

    engine: Engine
    anchor_pid: int  # the launch ends when this process exits
    anchor_ticks: int
    members: dict[int, LaunchProcess] = {}  # by pid, including processes that exited recently
    # True if the version came from the log. A later banner may then replace it, because the first banner read can be an
    # earlier launch's.
    version_is_logged: bool = False
    was_ready: bool | None = None
    cards: dict[str, GpuBeforeExit] = {}  # by GPU UUID
    cgroup: Cgroup | None = None
    kernel_lines: list[tuple[float, str]] = []
    log_marks: list[LogPosition] = []
    model_files: ModelFiles = ModelFiles()
    is_on_demand: bool = False  # its parent starts and stops it as requests come and go
    child_page_faults: int | None = None  # of a server with runners
    lost_child: bool = False  # whether that count rose in the last scan
    trace: ProcessLineage | None = None  # set only with --docker or --journal-unit

    @property
    def living(self) -> set[int]:
        return {pid for pid, member in self.members.items() if member.gone_at is None}

    def note_members(self, alive: Mapping[int, LaunchProcess], now: float) -> bool:
        """Record the launch's live processes, and return whether any has exited since the previous scan."""
        lost = self.living - alive.keys()
        for pid in lost:
            self.members[pid].gone_at = now
        recent = {
            pid: member for pid, member in self.members.items() if now - (member.gone_at or now) <= OOM_EVIDENCE_SECONDS
        }
        self.members = {**recent, **alive}
        return bool(lost)

    def note_children(self, page_faults: int | None) -> None:
        """Record whether the server has collected a child, which may have started and exited between two scans."""
        earlier, self.child_page_faults = self.child_page_faults, page_faults
        self.lost_child = earlier is not None and page_faults is not None and page_faults > earlier

    def note_logged_version(self, version: str | None) -> None:
        if version and (self.version_is_logged or not self.engine.version):
            self.engine, self.version_is_logged = self.engine.model_copy(update={"version": version}), True

    def note_kills(self, kills: Sequence[KernelOomKill], now: float) -> None:
        """Keep the kernel's log lines for OOM kills of this launch's processes.

        A kill matches by pid, or by cgroup if only this engine runs in the cgroup. The pid is not enough, because a
        worker may be killed before the agent has seen it, or be known to the agent only by its pid in a container.
        """
        cgroup = self.cgroup.name if self.cgroup and self.cgroup.exclusive else None
        lost_process = self.lost_child or any(member.gone_at == now for member in self.members.values())
        for kill in kills:
            if kill.pid in self.members or (cgroup and kill.cgroup == cgroup and lost_process):
                self.kernel_lines += [(now, line) for line in kill.lines]
        recent = [(at, line) for at, line in self.kernel_lines if now - at <= OOM_EVIDENCE_SECONDS]
        self.kernel_lines = recent[-_MAX_KERNEL_LINES:]

    def forget_kills(self) -> None:
        self.kernel_lines = []
        if self.cgroup:
            self.cgroup.own_kills = []

    def note_gpus(self, gpus: Sequence[Gpu]) -> None:
        for gpu in gpus:
            if gpu.processes and any(process.engine_id == self.engine.id for process in gpu.processes):
                self.cards[gpu.uuid] = GpuBeforeExit(
                    uuid=gpu.uuid,
                    memory_total_bytes=gpu.memory_total_bytes,
                    memory_used_bytes=gpu.memory_used_bytes,
                    processes=gpu.processes,
                )

    def host_memory(self, proc: ProcFs) -> EngineMemory | None:
        sizes = [
            max(0, size - self.members[pid].inherited_bytes)
            for pid in self.living
            if (size := proc.anonymous_bytes(pid)) is not None
        ]
        if not sizes:
            return None
        limit, used = (self.cgroup.nearest_limit() if self.cgroup else None) or (None, None)
        return EngineMemory(
            engine_id=self.engine.id, anonymous_bytes=sum(sizes), cgroup_limit_bytes=limit, cgroup_used_bytes=used
        )

    def facts(self, startup_lines: list[str]) -> LaunchFacts | None:
        config, size = self.model_files.config_json, self.model_files.weight_bytes
        if not (config or size or startup_lines):
            return None
        return LaunchFacts(engine_id=self.engine.id, config_json=config, weight_bytes=size, startup_lines=startup_lines)

    def exit_event(self, log_path: str | None, log_lines: list[str], now: float) -> EngineExitEvent:
        kills = self.cgroup.kills_of_engine() if self.cgroup else None
        return EngineExitEvent(
            id=f"exit:{self.engine.id}",
            at=now,
            engine=self.engine,
            was_ready=self.was_ready,
            log_path=log_path,
            log_lines=log_lines,
            kernel_lines=[line for _, line in self.kernel_lines],
            cgroup_oom_kills=kills,
            cgroup_memory_limit_bytes=self.cgroup.limit_bytes if self.cgroup else None,
            cards=list(self.cards.values())[:_MAX_GPUS],
            stopped_on_purpose=(self.is_on_demand and not (self.kernel_lines or kills)) or None,
        )
