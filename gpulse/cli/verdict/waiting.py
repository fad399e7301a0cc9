"""Decides which change is the gate's, and polls it until it has a verdict."""

import sys
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from time import monotonic, sleep
from typing import Protocol

from gpulse.cli.remote import UnavailableError
from gpulse.cli.verdict.sources import ChangeSource
from gpulse.common.durations import describe_duration, describe_precisely
from gpulse.common.errors import InputError
from gpulse.common.tables import printable
from gpulse.protocol.changes import ChangeDetail, ChangeOut, Verdict

_POLL_SECONDS = 3
_MAX_OUTAGE_SECONDS = 180
_PROGRESS_SECONDS = 60  # some CI systems end a job that prints nothing
_RECORDING_SECONDS = 30  # for a deploy to show in health checks and agents' reports, at their default intervals
_ROLLOUT_STATES = ("starting", "draining", "down", "stuck", "crash-looping", "unknown")


@dataclass(frozen=True)
class Poll:
    change: ChangeDetail | None  # None while no change can be taken for the gate's
    status: str


class Subject(Protocol):
    def poll(self) -> Poll: ...


def is_decided(change: ChangeOut) -> bool:
    """Return whether to stop waiting. A regression is harming users, so `worse` need not be final."""
    return change.is_final or change.verdict == Verdict.WORSE


def latest_change(source: ChangeSource) -> ChangeOut | None:
    return next((change for change in source.recent_changes() if change.kind != "benchmark"), None)


@dataclass(frozen=True)
class OneChange:
    source: ChangeSource
    change_id: int

    def poll(self) -> Poll:
        change = self.source.change(self.change_id)
        if not is_decided(change):
            self.source.check_evaluation()
        return Poll(change, f"change {change.id} ({change.summary}): {change.reason}")


class LatestChange:
    """Follows an endpoint's latest change, without taking an earlier deploy for one that is not recorded yet.

    A change that is recorded while the command runs always counts. One that was there before counts only once gpulse
    has had time to record a newer one. If that change already had its verdict, it must also be recent, and no replica
    may be in the middle of a rollout.
    """

    def __init__(self, source: ChangeSource, max_age: timedelta) -> None:
        self._source, self._max_age = source, max_age
        self._first = latest_change(source)
        self._quiet_since = monotonic()
        self._oldest = datetime.now(UTC) - max_age

    def poll(self) -> Poll:
        self._source.check_evaluation()
        if (latest := latest_change(self._source)) is None:
            return Poll(None, "no change is recorded; --mark records a deploy that gpulse cannot see")
        if self._first and latest.id == self._first.id and (doubt := self._doubt_about(self._first)):
            return Poll(None, doubt)
        return OneChange(self._source, latest.id).poll()

    def _doubt_about(self, change: ChangeOut) -> str | None:
        if is_decided(change):
            to_accept = f"--id {change.id} gives its verdict"
            if change.at < self._oldest:
                age = describe_duration(self._max_age)
                return f"no new change is recorded, and the latest is over {age} old; {to_accept}"
            for name, state in self._source.replica_states().items():
                if state in _ROLLOUT_STATES:
                    self._quiet_since = monotonic()
                    return f"replica {name} is {state}, so the latest change may be an earlier deploy's; {to_accept}"
        if monotonic() - self._quiet_since < _RECORDING_SECONDS:
            return f"change {change.id} counts only if no newer one is recorded within {_RECORDING_SECONDS} s"
        return None


def wait_for_verdict(subject: Subject, timeout: timedelta) -> ChangeDetail:
    """Return the change once it is decided, or as it stands at the timeout. Progress goes to standard error."""
    began = reached_at = printed_at = monotonic()
    printed = ""
    while True:
        try:
            poll = subject.poll()
            reached_at = monotonic()
        except UnavailableError as error:
            if monotonic() - reached_at >= _MAX_OUTAGE_SECONDS:
                raise
            poll = Poll(None, str(error))
        now = monotonic()
        seconds_left = began + timeout.total_seconds() - now
        if poll.change and (is_decided(poll.change) or seconds_left <= 0):
            return poll.change
        elapsed = describe_precisely(timedelta(seconds=now - began))
        if seconds_left <= 0:
            raise InputError(printable(f"no verdict after {elapsed}: {poll.status}"))
        if poll.status != printed or now - printed_at >= _PROGRESS_SECONDS:
            print(printable(f"gpulse: waiting, {elapsed} so far: {poll.status}"), file=sys.stderr, flush=True)
            printed, printed_at = poll.status, now
        sleep(min(_POLL_SECONDS, seconds_left))
