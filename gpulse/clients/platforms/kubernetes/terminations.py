"""Explains a replica's latest failure. In a multi-node engine, it finds the rank that caused the others to exit."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from gpulse.clients.platforms.base import PlatformProblem, Termination
from gpulse.clients.platforms.kubernetes import problems
from gpulse.clients.platforms.kubernetes.api import KubernetesApi
from gpulse.clients.platforms.kubernetes.exits import ContainerExit
from gpulse.clients.platforms.kubernetes.groups import PodGroup
from gpulse.clients.platforms.kubernetes.logs import PodLogExcerpt, exit_excerpt, read_exit_log
from gpulse.clients.platforms.kubernetes.probe_kills import probe_kill
from gpulse.clients.platforms.kubernetes.state import ReplicaFailure, ReplicaHistory
from gpulse.diagnosis.causes import CAUSES
from gpulse.diagnosis.causes.base import CausePriority
from gpulse.diagnosis.crash import explain_exit
from gpulse.diagnosis.launch import Launch

_MAX_TRIES = 3
_MAX_RANKS_READ = 8
_MAX_AGE_FOR_LOGS = timedelta(hours=1)
_SECONDARY_CAUSES = ("nccl-failure", "engine-hang")
_NEVER_RAN = ("StartError", "ContainerCannotRun")


@dataclass(frozen=True)
class _ExitAnalysis:
    """What the status, log and events of one container exit show."""

    container_exit: ContainerExit
    excerpt: PodLogExcerpt
    has_log: bool  # also True if no log is needed
    was_ready: bool | None
    cause: str | None
    problem: PlatformProblem | None = None

    @property
    def is_root_cause(self) -> bool:
        return self.cause is not None and self.cause not in _SECONDARY_CAUSES


async def new_termination(
    api: KubernetesApi, history: ReplicaHistory, group: PodGroup, exits: list[ContainerExit], now: datetime
) -> Termination | None:
    """Return the latest failure as a Termination, or None once there is nothing new to report about it."""
    failure = history.failure
    if failure is None or failure.is_explained or failure.tries >= _MAX_TRIES:
        return None
    related = sorted(
        (container_exit for container_exit in exits if container_exit.id in failure.ends),
        key=lambda container_exit: (container_exit.at, container_exit.engine_pod is group.leader),
    )
    if not related or (failure.named and not api.may_request("pods/log")):
        return None
    is_old = now - failure.at > _MAX_AGE_FOR_LOGS and group.leader.status.ready and not history.is_looping
    failure.tries += api.may_request("pods/log")
    analyses = []
    for container_exit in related[:_MAX_RANKS_READ]:
        analyses.append(await _analyse_exit(api, container_exit, failure, with_log=not is_old))
        if analyses[-1].is_root_cause:
            break
    best = min(analyses, key=lambda analysis: (not analysis.is_root_cause, analysis.cause in _SECONDARY_CAUSES))
    if all(analysis.has_log for analysis in analyses):
        failure.tries, failure.is_explained = _MAX_TRIES, best.is_root_cause
    # Keep the exit that was reported earlier as the cause. Its pod may have been deleted since, leaving only the exits
    # that it caused in other ranks.
    if failure.named and not best.is_root_cause and failure.named != best.container_exit.id:
        return None
    failure.named, failure.was_ready = best.container_exit.id, best.was_ready
    history.version = best.excerpt.version or history.version
    return _termination(failure, group, best)


async def _analyse_exit(
    api: KubernetesApi, container_exit: ContainerExit, failure: ReplicaFailure, with_log: bool
) -> _ExitAnalysis:
    if container_exit.is_pod_removal:
        removal = problems.removed(container_exit.engine_pod.pod)
        return _ExitAnalysis(container_exit, PodLogExcerpt(), True, failure.was_ready, removal.cause, removal)
    never_ran = container_exit.state.reason in _NEVER_RAN
    read = await read_exit_log(api, container_exit) if with_log and not never_ran else None
    # With terminationMessagePolicy: FallbackToLogsOnError, the status itself holds the log's last lines.
    excerpt = read if read and read.lines else exit_excerpt(container_exit.state.message)
    was_ready = failure.was_ready or (failure.was_ready if excerpt.got_ready is None else excerpt.got_ready)
    cause = "host-oom-kill" if container_exit.is_oom_kill else _cause_in(excerpt, was_ready)
    problem = None
    if never_ran and cause is None:
        problem = problems.could_not_run(container_exit.engine_pod.pod, container_exit.container, container_exit.state)
    elif (
        with_log and not container_exit.is_oom_kill and (cause is None or CAUSES[cause].priority != CausePriority.ROOT)
    ):
        problem = await probe_kill(api, container_exit, excerpt.lines, was_ready)
    has_log = read is not None or never_ran or not with_log
    return _ExitAnalysis(container_exit, excerpt, has_log, was_ready, problem.cause if problem else cause, problem)


def _cause_in(excerpt: PodLogExcerpt, was_ready: bool | None) -> str | None:
    crash = explain_exit(excerpt.lines, was_ready=was_ready, version=None, launch=Launch(), form=None)
    return crash.finding.cause if crash else None


def _termination(failure: ReplicaFailure, group: PodGroup, analysis: _ExitAnalysis) -> Termination:
    container_exit = analysis.container_exit
    how = container_exit.how(group.describe(container_exit.engine_pod))
    if followers := [name for name in failure.pods if name != container_exit.engine_pod.name]:
        how += f". It failed first, and took {', '.join(followers[:5])} with it"
    return Termination(
        id=failure.id,
        instance=group.key,
        at=container_exit.at,
        how=how,
        is_oom_kill=container_exit.is_oom_kill and not container_exit.is_pod_removal,
        was_ready=analysis.was_ready,
        log_lines=analysis.excerpt.lines,
        trouble=analysis.problem,
    )
