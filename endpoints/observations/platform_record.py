"""What polls of an endpoint's platform have seen. It is stored, so any worker can evaluate it."""

from datetime import datetime, timedelta

from pydantic import BaseModel

from endpoints.serverless.queue_record import QueueRecord
from gpulse.clients.platforms.base import MAX_INSTANCES, MAX_LOG_LINES, Instance, PlatformSnapshot, Termination

_KEPT_TERMINATIONS = 30
_KEPT_LOGS = 5
_SLACK = timedelta(seconds=45)
_CLOCK_ERROR = timedelta(minutes=1)


class PlatformRecord(BaseModel):
    snapshot: PlatformSnapshot | None = None  # the last successful poll, plus earlier terminations
    read_at: datetime | None = None
    tried_at: datetime | None = None
    error: str = ""  # of the last poll, if it failed
    watched_since: datetime | None = None  # when polling last began after a gap; nothing earlier was observed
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
        before = {instance.key: instance for instance in self.snapshot.instances} if self.snapshot else {}
        unique = {instance.key: instance for instance in snapshot.instances[:MAX_INSTANCES]}.values()
        instances = [self._dated(instance, before.get(instance.key), at) for instance in unique]
        terminations = self._with_earlier(snapshot.terminations, before, at)
        self.snapshot = snapshot.model_copy(update={"instances": instances, "terminations": terminations})
        self.read_at, self.tried_at, self.error = at, at, ""
        self.has_had_instances = self.has_had_instances or bool(instances)

    def _dated(self, instance: Instance, before: Instance | None, at: datetime) -> Instance:
        """Return the instance with `since` set to when its current phase began."""
        is_same = before is not None and before.phase == instance.phase and self.watched_since != at
        given = instance.since if instance.since and instance.since <= at else None  # the platform's clock may be ahead
        since = given or (before.since if before and is_same else None) or at
        return instance.model_copy(update={"since": min(since, at)})

    def _with_earlier(self, polled: list[Termination], before: dict[str, Instance], at: datetime) -> list[Termination]:
        """Merge newly polled terminations with the stored ones. Only the newest few keep their log lines."""
        kept = {termination.id: termination for termination in self.snapshot.terminations} if self.snapshot else {}
        for termination in polled:
            # If the last poll listed the instance, it ended after that poll, whatever the platform's clock says.
            is_misdated = (
                termination.instance in before and self.read_at and termination.at < self.read_at - _CLOCK_ERROR
            )
            when = kept[termination.id].at if termination.id in kept else at if is_misdated else min(termination.at, at)
            lines = termination.log_lines[-MAX_LOG_LINES:] or (
                kept[termination.id].log_lines if termination.id in kept else []
            )
            kept[termination.id] = termination.model_copy(update={"at": when, "log_lines": lines})
        ordered = sorted(kept.values(), key=lambda termination: termination.at)[-_KEPT_TERMINATIONS:]
        with_logs = {
            termination.id
            for termination in [termination for termination in ordered if termination.log_lines][-_KEPT_LOGS:]
        }
        return [
            termination if termination.id in with_logs else termination.model_copy(update={"log_lines": []})
            for termination in ordered
        ]

    def why_unknown(self, now: datetime, interval: timedelta) -> str | None:
        """Return why there is no current reading of the platform, or None if there is one."""
        if self.error:
            return self.error
        if self.read_at is None:
            return "not checked yet"
        return "gpulse has not checked it lately" if now - self.read_at > max_reading_gap(interval) else None


def max_reading_gap(interval: timedelta) -> timedelta:
    return 2 * interval + _SLACK
