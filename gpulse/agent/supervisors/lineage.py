"""Finds the run that an engine's process belongs to."""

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
_START_LAG_SECONDS = 1  # a supervisor notes a start a moment after the process has begun


class ProcessLineage(BaseModel):
    """What can still tie a process to a run once it has gone."""

    owners: list[str]
    starts: dict[int, float]  # of the process and its ancestors, by pid
    alive_at: float

    @classmethod
    def of(cls, proc: ProcFs, table: ProcessTable, engine: Engine, now: float) -> "ProcessLineage":
        lineage = [table.processes[engine.pid], *table.ancestors(engine.pid)]
        owners = [*filter(None, [engine.container_id]), *_UNIT.findall(proc.text(engine.pid, "cgroup"))]
        return cls(owners=owners, starts={one.pid: proc.started_at(one) for one in lineage}, alive_at=now)

    def runs_among(self, runs: Iterable["SupervisedRun"]) -> list["SupervisedRun"]:
        """The run of each owner that it was alive in. A container comes before the unit that holds it."""
        found: dict[str, SupervisedRun] = {}
        for run in sorted(filter(self._fits, runs), key=lambda run: (run.supervisor, run.started_at)):
            found.setdefault(run.owner, run)
        return list(found.values())

    def _fits(self, run: "SupervisedRun") -> bool:
        if not run.started_at - _START_LAG_SECONDS <= self.alive_at <= (run.ended_at or self.alive_at):
            return False
        # The supervisor's pids may be of another namespace, so the start time must agree too.
        started_at = self.starts.get(run.pid or 0)
        is_same_process = started_at is not None and abs(started_at - run.started_at) < _SAME_START_SECONDS
        return is_same_process or run.owner in self.owners
