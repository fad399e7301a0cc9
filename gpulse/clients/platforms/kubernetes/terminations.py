"""Explains a replica's last failure. Of several ranks, it names the one whose end was not another's echo."""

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

_MAX_TRIES, _MAX_RANKS_READ = 3, 8
_MAX_AGE_FOR_LOGS = timedelta(hours=1)
_SECONDARY_CAUSES = ("nccl-failure", "engine-hang")
_NEVER_RAN = ("StartError", "ContainerCannotRun")


@dataclass(frozen=True)
class _ExitAnalysis:
    end: ContainerExit
    excerpt: PodLogExcerpt
    has_log: bool  # or needs none
    was_ready: bool | None
    cause: str | None
    trouble: PlatformProblem | None = None

    @property
    def is_own_fault(self) -> bool:
        return self.cause is not None and self.cause not in _SECONDARY_CAUSES


async def new_termination(
    api: KubernetesApi, track: ReplicaHistory, group: PodGroup, ends: list[ContainerExit], now: datetime
) -> Termination | None:
    """None once the server has been told all that can be had."""
    failure = track.failure
    if failure is None or failure.is_explained or failure.tries >= _MAX_TRIES:
        return None
    ours = sorted((end for end in ends if end.id in failure.ends), key=lambda end: (end.at, end.of is group.leader))
    if not ours or (failure.named and not api.may_ask("pods/log")):
        return None
    is_old = now - failure.at > _MAX_AGE_FOR_LOGS and group.leader.status.ready and not track.is_looping
    failure.tries += api.may_ask("pods/log")
    accounts = []
    for end in ours[:_MAX_RANKS_READ]:
        accounts.append(await _analyse_exit(api, end, failure, with_log=not is_old))
        if accounts[-1].is_own_fault:
            break
    best = min(accounts, key=lambda one: (not one.is_own_fault, one.cause in _SECONDARY_CAUSES))
    if all(one.has_log for one in accounts):
        failure.tries, failure.is_explained = _MAX_TRIES, best.is_own_fault
    # The rank that was named may have been deleted since, and what is left is only its echo.
    if failure.named and not best.is_own_fault and failure.named != best.end.id:
        return None
    failure.named, failure.was_ready = best.end.id, best.was_ready
    track.version = best.excerpt.version or track.version
    return _termination(failure, group, best)


async def _analyse_exit(
    api: KubernetesApi, end: ContainerExit, failure: ReplicaFailure, with_log: bool
) -> _ExitAnalysis:
    if end.is_of_pod:
        removal = problems.removed(end.of.pod)
        return _ExitAnalysis(end, PodLogExcerpt(), True, failure.was_ready, removal.cause, removal)
    never_ran = end.state.reason in _NEVER_RAN
    read = await read_exit_log(api, end) if with_log and not never_ran else None
    # With terminationMessagePolicy: FallbackToLogsOnError, the status itself holds the log's last lines.
    excerpt = read if read and read.lines else exit_excerpt(end.state.message)
    was_ready = failure.was_ready or (failure.was_ready if excerpt.got_ready is None else excerpt.got_ready)
    cause = "host-oom-kill" if end.is_oom_kill else _cause_in(excerpt, was_ready)
    trouble = None
    if never_ran and cause is None:
        trouble = problems.could_not_run(end.of.pod, end.container, end.state)
    elif with_log and not end.is_oom_kill and (cause is None or CAUSES[cause].rank != CausePriority.ROOT):
        trouble = await probe_kill(api, end, excerpt.lines, was_ready)
    has_log = read is not None or never_ran or not with_log
    return _ExitAnalysis(end, excerpt, has_log, was_ready, trouble.cause if trouble else cause, trouble)


def _cause_in(excerpt: PodLogExcerpt, was_ready: bool | None) -> str | None:
    crash = explain_exit(excerpt.lines, was_ready=was_ready, version=None, launch=Launch(), form=None)
    return crash.finding.cause if crash else None


def _termination(failure: ReplicaFailure, group: PodGroup, account: _ExitAnalysis) -> Termination:
    end = account.end
    how = end.how(group.describe(end.of))
    if followers := [name for name in failure.pods if name != end.of.name]:
        how += f". It failed first, and took {', '.join(followers[:5])} with it"
    return Termination(
        id=failure.id,
        instance=group.key,
        at=end.at,
        how=how,
        is_oom_kill=end.is_oom_kill and not end.is_of_pod,
        was_ready=account.was_ready,
        log_lines=account.excerpt.lines,
        trouble=account.trouble,
    )
