"""What a worker does at beat's ticks. Every worker hears each of them."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

from django.utils import timezone

from gpulse.core import heartbeats
from gpulse.core.runtime.background import RetriedJob
from gpulse.server.liveness_files import LivenessFile

Job = Callable[[], None]

TAKE_OVER_TICKS = 3
_SLOW_THREADS = 3


class EvaluationLeader:
    """Keeps evaluation on the worker that has the fleet in memory, until that one stops.

    It is only a preference, and holds nothing: evaluation's own lock is what keeps two from running at once.
    """

    def __init__(self, evaluate: Job) -> None:
        self._evaluate = evaluate
        self.is_leader = False
        self._last_beat: datetime | None = None
        self._quiet_ticks: int | None = None

    def evaluate_fleet(self) -> None:
        beat = heartbeats.last_beat(heartbeats.EVALUATION)
        if self._quiet_ticks is None:
            self.is_leader = beat is None or timezone.now() - beat > timedelta(seconds=TAKE_OVER_TICKS)
            self._quiet_ticks = 0
        elif beat != self._last_beat:
            self.is_leader, self._quiet_ticks = False, 0
        else:
            # Counted and not timed, so that a pause of beat's moves nothing.
            self._quiet_ticks += 1
            self.is_leader |= self._quiet_ticks >= TAKE_OVER_TICKS
        self._last_beat = beat
        if self.is_leader:
            self._evaluate()
            self._last_beat = heartbeats.last_local_beat(heartbeats.EVALUATION) or beat


class JobRunner:
    """Runs one job in the background. A tick that finds it still running passes it by."""

    def __init__(self, job: Job, threads: ThreadPoolExecutor) -> None:
        self._attempts, self._threads = RetriedJob(job), threads
        self._is_busy = False

    def start(self) -> None:
        if not self._is_busy:
            self._is_busy = True
            self._threads.submit(self._run)

    def _run(self) -> None:
        try:
            if self._attempts.attempt():
                LivenessFile.TASK_DONE.note()
        finally:
            self._is_busy = False


class TickDispatcher:
    """Jobs of every second have a thread each, and run on every worker. The rest go with evaluation, for its cache."""

    def __init__(self, jobs: Mapping[Job, float], evaluation: Job) -> None:
        self._lead = EvaluationLeader(evaluation)
        self._lanes: dict[float, list[JobRunner]] = {seconds: [] for seconds in jobs.values()}
        shared = ThreadPoolExecutor(_SLOW_THREADS, "slow-jobs")
        for job, seconds in jobs.items():
            threads = shared if seconds > 1 else ThreadPoolExecutor(1, job.__name__)
            self._lanes[seconds].append(JobRunner(self._lead.evaluate_fleet if job is evaluation else job, threads))

    @property
    def periods(self) -> list[float]:
        return list(self._lanes)

    def tick(self, seconds: float) -> None:
        if seconds <= 1 or self._lead.is_leader:
            for lane in self._lanes.get(seconds, []):
                lane.start()
