"""Reads the stored logs of serverless workers for an error, a start in progress, or a crash loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache

from endpoints.serverless.view import ServerlessView
from gpulse.clients.platforms.runpod.details import WorkerLog
from gpulse.clients.platforms.runpod.worker_logs import LOOP_CRASHES
from gpulse.diagnosis.causes.base import LaunchStage
from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.crash import ExitDiagnosis, explain_exit
from gpulse.diagnosis.launch import Launch
from gpulse.diagnosis.logs.analysis import diagnose_launch
from gpulse.diagnosis.logs.timeline import StartupTimeline


@dataclass(frozen=True)
class WorkerLogAnalysis:
    log: WorkerLog | None = None  # the most informative log
    error: ExitDiagnosis | None = None
    timeline: StartupTimeline | None = None

    @property
    def phase(self) -> str | None:
        return self.timeline.phases[-1].name if self.timeline and self.timeline.phases else None

    @property
    def lines(self) -> list[str]:
        return (self.log.lines or self.log.system_lines) if self.log else []


def analyse_logs(logs: Sequence[WorkerLog], endpoint: ServerlessView) -> WorkerLogAnalysis:
    """Return the first error that any log shows, or else the start-up timeline of the first log that has lines."""
    config_format, launch = endpoint.row.spec.fixes_as or ConfigFormat.RUNPOD, endpoint.launch or Launch()
    for log in logs:
        was_killed = bool(log.crashes and log.crashes[-1].is_oom_kill)
        for lines in filter(None, (log.lines, log.system_lines)):
            error = explain_exit(
                lines, oom_killed=was_killed, was_ready=None, version=None, launch=launch, form=config_format
            )
            if error:
                return WorkerLogAnalysis(log, error)
    best = next((log for log in logs if log.lines), next(iter(logs), None))
    return WorkerLogAnalysis(best, None, _timeline(tuple(best.lines)) if best and best.lines else None)


def crashes_in(log: WorkerLog, since: datetime, moved_at: datetime | None) -> int:
    """Return the number of crashes if they amount to a loop, or else 0. Crashes before the last job do not count."""
    crashes = [crash for crash in log.crashes if not (crash.at and moved_at and crash.at < moved_at)]
    number = max(len(crashes), sum(start >= since for start in log.starts) - 1)
    return number if number >= LOOP_CRASHES else 0


@lru_cache(maxsize=256)
def _timeline(lines: tuple[str, ...]) -> StartupTimeline:
    return diagnose_launch(lines, LaunchStage.UNKNOWN, {}).timeline
