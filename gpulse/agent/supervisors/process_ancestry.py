"""Finds the container or unit run that an engine's process belongs to."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from pydantic import BaseModel

from gpulse.agent.process_table import ProcessTable
from gpulse.agent.procfs import ProcFs
from gpulse.protocol.report import Engine

if TYPE_CHECKING:
    from gpulse.agent.supervisors.runs import SupervisedRun

_UNIT = re.compile(r"/([^/\n]+\.(?:service|scope))(?=/|$)", re.MULTILINE)
_SAME_START_SECONDS = 5
_START_LAG_SECONDS = 1  # Docker or systemd records a start slightly after the process has begun


class ProcessLineage(BaseModel):
    """A process's container, units and ancestors, which can tie it to a run even after it has exited."""

    owners: list[str]  # container id and unit names
    starts: dict[int, float]  # start times of the process and its ancestors, by pid
    alive_at: float

    @classmethod
    def of(cls, proc: ProcFs, table: ProcessTable, engine: Engine, now: float) -> "ProcessLineage":
        lineage = [table.processes[engine.pid], *table.ancestors(engine.pid)]
        owners = [*filter(None, [engine.container_id]), *_UNIT.findall(proc.text(engine.pid, "cgroup"))]
        return cls(owners=owners, starts={process.pid: proc.started_at(process) for process in lineage}, alive_at=now)

    def runs_among(self, runs: Iterable["SupervisedRun"]) -> list["SupervisedRun"]:
        """Return the runs in which the process was alive, one per container or unit, containers first."""
        found: dict[str, SupervisedRun] = {}
        for run in sorted(filter(self._fits, runs), key=lambda run: (run.supervisor, run.started_at)):
            found.setdefault(run.owner, run)
        return list(found.values())

    def _fits(self, run: "SupervisedRun") -> bool:
        if not run.started_at - _START_LAG_SECONDS <= self.alive_at <= (run.ended_at or self.alive_at):
            return False
        # The supervisor's pids may belong to another PID namespace, so the start time must match too.
        started_at = self.starts.get(run.pid or 0)
        is_same_process = started_at is not None and abs(started_at - run.started_at) < _SAME_START_SECONDS
        return is_same_process or run.owner in self.owners
