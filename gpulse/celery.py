"""The Celery app of distributed mode. Start it with `gpulse worker` and `gpulse beat`, which set Django up first."""

import ssl
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from celery import Celery, bootsteps
from django.conf import settings
from kombu.entity import Exchange, Queue

from fleet.ingest.queue import POLL_SECONDS, ReportQueue
from fleet.ingest.reports import heartbeat_name
from fleet.models import Transport
from gpulse.alerts.tasks import evaluate_fleet
from gpulse.capacity.benchmarks.supervisor import end_runs, start_run
from gpulse.capacity.benchmarks.tasks import waiting_run_ids
from gpulse.core import heartbeats
from gpulse.core.runtime.background import PeriodicThread, RetriedJob
from gpulse.jobs import JOBS
from gpulse.server.beat_scheduler import MonotonicScheduler
from gpulse.server.liveness_files import LivenessFile
from gpulse.server.ticks import TickDispatcher

WORK_QUEUE = "gpulse.work"  # never the report queue: see fleet/ingest/queue.py
BENCH_QUEUE = "gpulse.bench"
# Ticks are published to every worker and never stored. So they do not pile up, and a full Redis still passes them on.
_EVERY_WORKER = Exchange("gpulse.ticks", type="fanout")  # type: ignore[no-untyped-call]

assert settings.REDIS_URL is not None
# Celery's Django fixup would close the connections of a thread that runs no job, and import every view.
app = Celery("gpulse", broker=settings.REDIS_URL, fixups=[])
app.conf.update(
    task_queues=[Queue(WORK_QUEUE, _EVERY_WORKER), Queue(BENCH_QUEUE, Exchange(BENCH_QUEUE), BENCH_QUEUE)],  # type: ignore[no-untyped-call]
    task_default_queue=WORK_QUEUE,
    task_ignore_result=True,
    task_publish_retry=False,  # the next one does the same work
    broker_connection_retry_on_startup=True,
    broker_connection_max_retries=None,
    broker_channel_error_retry=True,  # or a worker that starts on a full Redis would exit, instead of emptying it
    broker_transport_options={"ack_emulation": False, "socket_connect_timeout": 5, "socket_timeout": 10},
    broker_use_ssl={"ssl_cert_reqs": ssl.CERT_REQUIRED} if settings.REDIS_URL.startswith("rediss://") else None,
    worker_cancel_long_running_tasks_on_connection_loss=True,  # there are none, and unset it warns
    worker_enable_remote_control=False,
    worker_hijack_root_logger=False,
    worker_redirect_stdouts=False,
    beat_scheduler=MonotonicScheduler,
)
_run_starter = ThreadPoolExecutor(1, "take-run")


def take_run(run_id: int) -> None:
    def start_offered_run() -> None:
        start_run(run_id)

    _run_starter.submit(RetriedJob(start_offered_run).attempt)


def offer_runs() -> None:
    """Again and again until a worker claims the row, so that a lost message costs a second."""
    for run_id in waiting_run_ids():
        _take_run.apply_async([run_id], queue=BENCH_QUEUE, expires=10)


def tick(seconds: float) -> None:
    _ticks.tick(seconds)


_ticks = TickDispatcher(JOBS | {offer_runs: 1}, evaluate_fleet)
_take_run = app.task(name="gpulse.take_run")(take_run)
app.task(name="gpulse.tick")(tick)
# Declaring the queue would write to Redis. Declaring the exchange does not.
_to_workers = {"queue": Queue(WORK_QUEUE, _EVERY_WORKER, no_declare=True), "declare": [_EVERY_WORKER]}  # type: ignore[no-untyped-call]
app.conf.beat_schedule = {
    f"every {seconds:g} s": {"task": "gpulse.tick", "args": [seconds], "schedule": seconds, "options": _to_workers}
    for seconds in _ticks.periods
}


class TakeReports(bootsteps.StartStopStep):  # type: ignore[misc]
    """Not a job of beat's: reports are stored without it, also by a worker that a full Redis keeps from starting."""

    repeater: PeriodicThread | None = None

    def start(self, worker: Any) -> None:
        assert settings.REDIS_URL is not None
        queue, heartbeat = ReportQueue(settings.REDIS_URL), heartbeat_name(Transport.CELERY)
        heartbeats.record_interruption(heartbeat)

        def take_reports() -> None:
            try:
                queue.take_reports()
            except Exception:
                heartbeats.record_interruption(heartbeat)
                raise
            LivenessFile.REPORTS_TAKEN.note()

        self.repeater = PeriodicThread(take_reports, POLL_SECONDS)
        self.repeater.start()

    def stop(self, worker: Any) -> None:
        if self.repeater:
            self.repeater.stop()


class EndRuns(bootsteps.StartStopStep):  # type: ignore[misc]
    def stop(self, worker: Any) -> None:
        end_runs()


# A worker takes on the step of each queue that it serves.
STEPS = {WORK_QUEUE: TakeReports, BENCH_QUEUE: EndRuns}
