"""Accumulates polls of a serverless queue: how long jobs have waited, what was billed, and how many jobs failed."""

from datetime import date, datetime, timedelta
from typing import Literal

from pydantic import BaseModel

from gpulse.clients.platforms.base import QueueCounts

FAILURE_WINDOW = timedelta(minutes=15)
_BUCKET_WIDTH = timedelta(minutes=1)
_COUNTING_LAG = timedelta(minutes=1)  # the longest that a job's end takes to show in the counters


class WorkerUsage(BaseModel):
    """Worker time, summed only between polls that have no gap between them."""

    watched_seconds: float = 0
    billed_seconds: float = 0  # in worker-seconds
    initializing_seconds: float = 0
    is_counted: bool = True  # False if the platform left out how many workers ran

    def add(self, before: QueueCounts, after: QueueCounts, seconds: float) -> None:
        self.watched_seconds += seconds
        first, second = billed_workers(before), billed_workers(after)
        if first is None or second is None:
            self.is_counted = False
            return
        self.billed_seconds += seconds * (first + second) / 2
        self.initializing_seconds += (
            seconds * sum(queue.workers.get("initializing", 0) for queue in (before, after)) / 2
        )


class UsagePeriod(WorkerUsage):
    since: datetime
    until: datetime

    @property
    def watched(self) -> timedelta:
        return timedelta(seconds=self.watched_seconds)


class QueueWait(UsagePeriod):
    """A period in which jobs were queued and none was taken or finished."""

    is_cold_start: bool = False  # a worker was seen to start for the queued jobs
    crashes: int = 0  # how often a worker was seen to turn unhealthy


class JobCountBucket(BaseModel):
    at: datetime
    completed: int = 0
    failed: int = 0


class ProbeJob(BaseModel):
    """A job that gpulse submitted to prove that the endpoint can run one."""

    sent_at: datetime
    give_up_at: datetime
    id: str | None = None  # None until RunPod's response arrives, and for good if the response was lost
    status: str | None = None
    outcome: Literal["completed", "failed", "given-up", "not-sent", "lost"] | None = None
    ended_at: datetime | None = None
    detail: str = ""
    delay_ms: int | None = None
    execution_ms: int | None = None
    is_given_up: bool = False  # the job has taken too long, and is to be cancelled
    was_throttled: bool = False  # it got a 429, and may be sent again after the Retry-After
    is_counted: bool = False  # the finished job has been subtracted from the platform's counters


class ProbeJobState(BaseModel):
    """The latest probe job, and what probe jobs have been charged to today's budget."""

    day: date | None = None
    charged: float = 0
    job: ProbeJob | None = None  # the latest
    due_at: datetime | None = None  # when the next step is due; while a request is in flight, its lease's end

    def charged_on(self, day: date) -> float:
        return self.charged if self.day == day else 0

    @property
    def outstanding(self) -> ProbeJob | None:
        return self.job if self.job and self.job.outcome is None else None


class QueueRecord(BaseModel):
    waiting: int = 0  # this and `running` leave out gpulse's own probe job
    running: int = 0
    day: date | None = None  # in UTC
    today: WorkerUsage = WorkerUsage()
    wait: QueueWait | None = None
    last_wait: QueueWait | None = None
    idle: UsagePeriod | None = None  # the period in which workers have been billed with no job
    moved_at: datetime | None = None  # when a job was last taken or finished
    proven_at: datetime | None = None  # when one of the users' jobs last completed
    tallies: list[JobCountBucket] = []
    probing: ProbeJobState = ProbeJobState()

    def add(self, before: QueueCounts | None, queue: QueueCounts, at: datetime, seconds: float | None) -> None:
        """Add one poll. `seconds` is the time since the previous poll, or None after a gap."""
        completed, failed = _increases(before, queue)
        has_moved = bool(completed or failed) or (before is not None and _was_taken(before, queue))
        self.moved_at = at if has_moved else self.moved_at
        completed, failed = self._without_own_job(queue, completed, failed, at)
        self.proven_at = at if completed and seconds is not None else self.proven_at
        self._count_jobs(at, *((completed, failed) if seconds is not None else (0, 0)))
        if self.day != at.date():
            self.day, self.today = at.date(), WorkerUsage()

        if self.wait and (has_moved or not queue.waiting):
            self.wait, self.last_wait = None, self.wait
        is_idle = bool(billed_workers(queue)) and not (self.waiting or self.running or completed or failed)
        self.idle = self.idle if is_idle else None
        if before and seconds is not None:
            since_midnight = at - at.replace(hour=0, minute=0, second=0, microsecond=0)
            self.today.add(before, queue, min(seconds, since_midnight.total_seconds()))
            for period in filter(None, (self.wait, self.idle)):
                period.add(before, queue, seconds)
        if is_idle:
            self.idle = self.idle or UsagePeriod(since=at, until=at)
            self.idle.until = at
        if queue.waiting:
            self._extend_wait(before, queue, at)

    def _extend_wait(self, before: QueueCounts | None, queue: QueueCounts, at: datetime) -> None:
        wait = self.wait = self.wait or QueueWait(since=at, until=at)
        wait.until = at
        was_cold = before is not None and not before.workers.get("running")
        wait.is_cold_start |= bool(queue.workers.get("initializing") or (was_cold and queue.workers.get("running")))
        wait.crashes += max(queue.workers.get("unhealthy", 0) - (before or queue).workers.get("unhealthy", 0), 0)

    def _without_own_job(self, queue: QueueCounts, completed: int, failed: int, at: datetime) -> tuple[int, int]:
        """Subtract the probe job from the gauges, and return the users' completed and failed jobs."""
        self.waiting, self.running = queue.waiting, queue.running
        job = self.probing.job
        # RunPod never returned the job's id, and its TTL has expired by now.
        if job and not (job.id or job.outcome) and at > job.give_up_at + _COUNTING_LAG:
            job.outcome, job.ended_at, job.is_counted = "lost", at, True
        if job is None or job.is_counted or at - (job.ended_at or at) > _COUNTING_LAG:
            return completed, failed
        if completed and job.outcome != "failed":
            job.is_counted, completed = True, completed - 1
        elif failed and job.outcome != "completed":
            job.is_counted, failed = True, failed - 1
        elif job.outcome is None and self.waiting and not (self.running and job.status == "IN_PROGRESS"):
            self.waiting -= 1
        elif job.outcome is None and self.running:
            self.running -= 1
        return completed, failed

    def _count_jobs(self, at: datetime, completed: int, failed: int) -> None:
        self.tallies = [bucket for bucket in self.tallies if at - bucket.at < FAILURE_WINDOW]
        if not (completed or failed):
            return
        if not self.tallies or at - self.tallies[-1].at >= _BUCKET_WIDTH:
            self.tallies.append(JobCountBucket(at=at))
        self.tallies[-1].completed += completed
        self.tallies[-1].failed += failed


def billed_workers(queue: QueueCounts) -> int | None:
    """Return how many workers are billed, or None if unknown. Minimum workers are billed even while idle."""
    if (running := queue.workers.get("running")) is None:
        return None
    return max(running, min(queue.min_workers or 0, running + queue.workers.get("idle", 0)))


def _increases(before: QueueCounts | None, after: QueueCounts) -> tuple[int, int]:
    """Return how many jobs completed and failed between two polls, or zeros if a counter was reset."""
    pairs = [(before.completed, after.completed), (before.failed, after.failed)] if before else [(None, None)] * 2
    completed, failed = (0 if old is None or new is None else new - old for old, new in pairs)
    return (completed, failed) if min(completed, failed) >= 0 else (0, 0)


def _was_taken(before: QueueCounts, after: QueueCounts) -> bool:
    # With no job running, a shorter queue means only that jobs were cancelled or expired.
    return after.running > before.running or bool(after.running and after.waiting < before.waiting)
