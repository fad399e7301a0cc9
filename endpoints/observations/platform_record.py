"""What has been read of an endpoint's platform. It is stored, so that no rule depends on one worker's memory."""

from datetime import datetime, timedelta

from pydantic import BaseModel

from endpoints.serverless.queue_record import QueueRecord
from gpulse.clients.platforms.base import MAX_INSTANCES, MAX_LOG_LINES, Instance, PlatformSnapshot, Termination

_KEPT_TERMINATIONS, _KEPT_LOGS = 30, 5
_SLACK = timedelta(seconds=45)
_CLOCK_ERROR = timedelta(minutes=1)


class PlatformRecord(BaseModel):
    snapshot: PlatformSnapshot | None = None  # the last good one, with the terminations of those before it
    read_at: datetime | None = None
    tried_at: datetime | None = None
    error: str = ""  # of the last try
    watched_since: datetime | None = None  # without a gap. Nothing is known to have lasted for longer than this
    has_had_instances: bool = False
    queue: QueueRecord | None = None

    def add_error(self, reason: str, at: datetime) -> None:
        self.tried_at, self.error = at, reason

    def add_snapshot(self, snapshot: PlatformSnapshot, at: datetime, interval: timedelta) -> None:
        if self.read_at is None or at - self.read_at > max_reading_gap(interval):
            self.watched_since = at
        if snapshot.queue:
            is_gap = self.watched_since == at or bool(self.error) or at < (self.read_at or at)
            seconds = None if is_gap else (at - (self.read_at or at)).total_seconds()
            self.queue = self.queue or QueueRecord()
            self.queue.add(self.snapshot.queue if self.snapshot else None, snapshot.queue, at, seconds)
        before = {one.key: one for one in self.snapshot.instances} if self.snapshot else {}
        unique = {one.key: one for one in snapshot.instances[:MAX_INSTANCES]}.values()
        instances = [self._dated(one, before.get(one.key), at) for one in unique]
        terminations = self._with_earlier(snapshot.terminations, before, at)
        self.snapshot = snapshot.model_copy(update={"instances": instances, "terminations": terminations})
        self.read_at, self.tried_at, self.error = at, at, ""
        self.has_had_instances = self.has_had_instances or bool(instances)

    def _dated(self, instance: Instance, before: Instance | None, at: datetime) -> Instance:
        is_same = before is not None and before.phase == instance.phase and self.watched_since != at
        given = instance.since if instance.since and instance.since <= at else None  # its clock may be ahead of ours
        since = given or (before.since if before and is_same else None) or at
        return instance.model_copy(update={"since": min(since, at)})

    def _with_earlier(self, found: list[Termination], before: dict[str, Instance], at: datetime) -> list[Termination]:
        kept = {one.id: one for one in self.snapshot.terminations} if self.snapshot else {}
        for one in found:
            # It is new since the last reading, whatever the platform's clock says.
            is_misdated = one.instance in before and self.read_at and one.at < self.read_at - _CLOCK_ERROR
            when = kept[one.id].at if one.id in kept else at if is_misdated else min(one.at, at)
            lines = one.log_lines[-MAX_LOG_LINES:] or (kept[one.id].log_lines if one.id in kept else [])
            kept[one.id] = one.model_copy(update={"at": when, "log_lines": lines})
        ordered = sorted(kept.values(), key=lambda one: one.at)[-_KEPT_TERMINATIONS:]
        with_logs = {one.id for one in [one for one in ordered if one.log_lines][-_KEPT_LOGS:]}
        return [one if one.id in with_logs else one.model_copy(update={"log_lines": []}) for one in ordered]

    def why_unknown(self, now: datetime, interval: timedelta) -> str | None:
        if self.error:
            return self.error
        if self.read_at is None:
            return "not checked yet"
        return "gpulse has not checked it lately" if now - self.read_at > max_reading_gap(interval) else None


def max_reading_gap(interval: timedelta) -> timedelta:
    return 2 * interval + _SLACK
