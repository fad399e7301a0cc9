"""Runs the periodic jobs on a Celery worker. Beat broadcasts one tick per job interval to every worker."""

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
    """Keeps rule evaluation on the worker that has the fleet cached in memory, until that worker stops.

    Leadership is only a preference. Evaluation's own lock is what prevents two evaluations from running at once.
    """

    def __init__(self, evaluate: Job) -> None:
        self._evaluate = evaluate
        self.is_leader = False
        self._last_beat: datetime | None = None
        self._quiet_ticks: int | None = None

    def evaluate_fleet(self) -> None:
        """Evaluate if this worker leads.

        Take the lead after TAKE_OVER_TICKS ticks in which no other worker evaluated.
        """
        beat = heartbeats.last_beat(heartbeats.EVALUATION)
        if self._quiet_ticks is None:
            self.is_leader = beat is None or timezone.now() - beat > timedelta(seconds=TAKE_OVER_TICKS)
            self._quiet_ticks = 0
        elif beat != self._last_beat:
            self.is_leader, self._quiet_ticks = False, 0
        else:
            # Ticks are counted, not timed, so that a pause in beat does not change the leader.
            self._quiet_ticks += 1
            self.is_leader |= self._quiet_ticks >= TAKE_OVER_TICKS
        self._last_beat = beat
        if self.is_leader:
            self._evaluate()
            self._last_beat = heartbeats.last_local_beat(heartbeats.EVALUATION) or beat


class JobRunner:
    """Runs one job in a background thread. A tick is skipped if the job is still running."""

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
    """Starts the jobs that are due at a tick.

    A job that runs every second has a thread of its own, and runs on every worker. Slower jobs share threads, and run
    only on the evaluation leader, which has the fleet cached.
    """

    def __init__(self, jobs: Mapping[Job, float], evaluation: Job) -> None:
        self._leader = EvaluationLeader(evaluation)
        self._runners: dict[float, list[JobRunner]] = {seconds: [] for seconds in jobs.values()}
        shared = ThreadPoolExecutor(_SLOW_THREADS, "slow-jobs")
        for job, seconds in jobs.items():
            threads = shared if seconds > 1 else ThreadPoolExecutor(1, job.__name__)
            self._runners[seconds].append(JobRunner(self._leader.evaluate_fleet if job is evaluation else job, threads))

    @property
    def periods(self) -> list[float]:
        return list(self._runners)

    def tick(self, seconds: float) -> None:
        if seconds <= 1 or self._leader.is_leader:
            for runner in self._runners.get(seconds, []):
                runner.start()
