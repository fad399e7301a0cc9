"""The Celery app of distributed mode. Start it with `gpulse worker` and `gpulse beat`, which set Django up first."""

import ssl
from collections.abc import Callable
from typing import Any

from celery import Celery, bootsteps
from django.conf import settings

from capacity.runs.supervisor import end_runs, start_run
from capacity.runs.tasks import waiting_run_ids
from core.background import Repeater, reconnecting
from fleet.queue import POLL_SECONDS, ReportQueue
from gpulse.jobs import JOBS
from gpulse.pulses import Pulse

WORK_QUEUE = "gpulse.work"  # never the report queue: see fleet/queue.py
BENCH_QUEUE = "gpulse.bench"

assert settings.REDIS_URL is not None
app = Celery("gpulse", broker=settings.REDIS_URL)
app.conf.update(
    task_default_queue=WORK_QUEUE,
    task_ignore_result=True,
    broker_connection_retry_on_startup=True,
    broker_connection_max_retries=None,
    broker_use_ssl={"ssl_cert_reqs": ssl.CERT_REQUIRED} if settings.REDIS_URL.startswith("rediss://") else None,
    worker_enable_remote_control=False,
    worker_hijack_root_logger=False,
    worker_redirect_stdouts=False,
    beat_scheduler="celery.beat:Scheduler",  # keeps no file
    # Without this Celery opens a new database connection for every task.
    CELERY_DB_REUSE_MAX=10_000,
)


def _as_task(job: Callable[[], None]) -> Callable[[], None]:
    def run() -> None:
        reconnecting(job)
        Pulse.TASK_DONE.note()

    return run


def take_run(run_id: int) -> None:
    reconnecting(start_run, run_id)


def offer_runs() -> None:
    """Again and again until a worker claims the row, so that a lost message costs a second."""
    for run_id in waiting_run_ids():
        _take_run.apply_async([run_id], queue=BENCH_QUEUE, expires=10)


_take_run = app.task(name="gpulse.take_run")(take_run)
for _job, _seconds in (JOBS | {offer_runs: 1}).items():
    _name = f"gpulse.{_job.__name__}"
    app.task(name=_name)(_as_task(_job))
    # A late run is worthless, since the next one does the same work.
    app.conf.beat_schedule[_name] = {"task": _name, "schedule": _seconds, "options": {"expires": max(_seconds, 10)}}


class TakeReports(bootsteps.StartStopStep):  # type: ignore[misc]
    """Not a task of beat's: a Redis that is full would refuse the very message that is to empty it."""

    repeater: Repeater | None = None

    def start(self, worker: Any) -> None:
        assert settings.REDIS_URL is not None
        queue = ReportQueue(settings.REDIS_URL)

        def take_reports() -> None:
            queue.take_reports()
            Pulse.REPORTS_TAKEN.note()

        self.repeater = Repeater(take_reports, POLL_SECONDS)
        self.repeater.start()

    def stop(self, worker: Any) -> None:
        if self.repeater:
            self.repeater.stop()


class EndRuns(bootsteps.StartStopStep):  # type: ignore[misc]
    def stop(self, worker: Any) -> None:
        end_runs()


# A worker takes on the step of each queue that it serves.
STEPS = {WORK_QUEUE: TakeReports, BENCH_QUEUE: EndRuns}
