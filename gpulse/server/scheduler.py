"""Runs the periodic jobs, each in a thread of its own. Embedded servers and workers use the same scheduler."""

from collections.abc import Callable, Mapping

from gpulse.core.runtime.background import PeriodicThread
from gpulse.server.leader_election import ROUND_SECONDS, LeaderElection

Job = Callable[[], None]


class Scheduler:
    """Runs `jobs` always, and `leader_jobs` while this process leads. Each maps a job to its interval in seconds."""

    def __init__(self, jobs: Mapping[Job, float], leader_jobs: Mapping[Job, float] | None = None) -> None:
        self._threads = {job: PeriodicThread(job, seconds) for job, seconds in jobs.items()}
        self._elections = []
        if leader_jobs:
            election = LeaderElection()
            self._elections.append(PeriodicThread(election.elect_leader, ROUND_SECONDS))
            for job, seconds in leader_jobs.items():
                self._threads[job] = PeriodicThread(job, seconds, only_while=election.is_leader)

    def start(self) -> None:
        for thread in (*self._elections, *self._threads.values()):
            thread.start()

    def stop(self) -> None:
        """Stop the jobs, and then give up the lead."""
        PeriodicThread.stop_all(self._threads.values())
        PeriodicThread.stop_all(self._elections)

    def run_now(self, job: Job) -> None:
        """Bring a job's next run forward. A leader's job still runs only on the leader."""
        self._threads[job].run_now()

    @property
    def is_healthy(self) -> bool:
        """Return whether the election can reach the database, and no job has hung."""
        has_hung = any(thread.has_hung for thread in self._threads.values())
        return not has_hung and all(thread.has_succeeded for thread in self._elections)
