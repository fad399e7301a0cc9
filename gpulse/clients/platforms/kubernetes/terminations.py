"""Explains a replica's last failure. Of several ranks, it names the one whose end was not another's echo."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from gpulse.clients.platforms.base import Termination, Trouble
from gpulse.clients.platforms.kubernetes import troubles
from gpulse.clients.platforms.kubernetes.api import Api
from gpulse.clients.platforms.kubernetes.ends import End
from gpulse.clients.platforms.kubernetes.groups import Group
from gpulse.clients.platforms.kubernetes.logs import Excerpt, ending_of, read_ending
from gpulse.clients.platforms.kubernetes.memo import Failure, Track
from gpulse.clients.platforms.kubernetes.probe_kills import probe_kill
from gpulse.diagnosis.causes import CAUSES
from gpulse.diagnosis.causes.base import Rank
from gpulse.diagnosis.crash import explain_exit
from gpulse.diagnosis.launch import Launch

_MOST_TRIES, _MOST_RANKS_READ = 3, 8
_OLD_NEWS = timedelta(hours=1)
_ECHOES = ("nccl-failure", "engine-hang")
_NEVER_RAN = ("StartError", "ContainerCannotRun")


@dataclass(frozen=True)
class _Account:
    end: End
    excerpt: Excerpt
    has_log: bool  # or needs none
    was_ready: bool | None
    cause: str | None
    trouble: Trouble | None = None

    @property
    def is_own_fault(self) -> bool:
        return self.cause is not None and self.cause not in _ECHOES


async def new_termination(api: Api, track: Track, group: Group, ends: list[End], now: datetime) -> Termination | None:
    """None once the server has been told all that can be had."""
    failure = track.failure
    if failure is None or failure.is_explained or failure.tries >= _MOST_TRIES:
        return None
    ours = sorted((end for end in ends if end.id in failure.ends), key=lambda end: (end.at, end.of is group.leader))
    if not ours or (failure.named and not api.may_ask("pods/log")):
        return None
    is_old = now - failure.at > _OLD_NEWS and group.leader.status.ready and not track.is_looping
    failure.tries += api.may_ask("pods/log")
    accounts = []
    for end in ours[:_MOST_RANKS_READ]:
        accounts.append(await _account(api, end, failure, with_log=not is_old))
        if accounts[-1].is_own_fault:
            break
    best = min(accounts, key=lambda one: (not one.is_own_fault, one.cause in _ECHOES))
    if all(one.has_log for one in accounts):
        failure.tries, failure.is_explained = _MOST_TRIES, best.is_own_fault
    # The rank that was named may have been deleted since, and what is left is only its echo.
    if failure.named and not best.is_own_fault and failure.named != best.end.id:
        return None
    failure.named, failure.was_ready = best.end.id, best.was_ready
    track.version = best.excerpt.version or track.version
    return _termination(failure, group, best)


async def _account(api: Api, end: End, failure: Failure, with_log: bool) -> _Account:
    if end.is_of_pod:
        removal = troubles.removed(end.of.pod)
        return _Account(end, Excerpt(), True, failure.was_ready, removal.cause, removal)
    never_ran = end.state.reason in _NEVER_RAN
    read = await read_ending(api, end) if with_log and not never_ran else None
    # With terminationMessagePolicy: FallbackToLogsOnError, the status itself holds the log's last lines.
    excerpt = read if read and read.lines else ending_of(end.state.message)
    was_ready = failure.was_ready or (failure.was_ready if excerpt.got_ready is None else excerpt.got_ready)
    cause = "host-oom-kill" if end.is_oom_kill else _cause_in(excerpt, was_ready)
    trouble = None
    if never_ran and cause is None:
        trouble = troubles.could_not_run(end.of.pod, end.container, end.state)
    elif with_log and not end.is_oom_kill and (cause is None or CAUSES[cause].rank != Rank.ROOT):
        trouble = await probe_kill(api, end, excerpt.lines, was_ready)
    has_log = read is not None or never_ran or not with_log
    return _Account(end, excerpt, has_log, was_ready, trouble.cause if trouble else cause, trouble)


def _cause_in(excerpt: Excerpt, was_ready: bool | None) -> str | None:
    crash = explain_exit(excerpt.lines, was_ready=was_ready, version=None, launch=Launch(), form=None)
    return crash.finding.cause if crash else None


def _termination(failure: Failure, group: Group, account: _Account) -> Termination:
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
