"""The Celery app of distributed mode. Start it with `gpulse worker` and `gpulse beat`, which set up Django first."""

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
# A tick is beat's message that some periodic jobs are due. Ticks are broadcast to every worker and never stored, so
# they do not pile up and a full Redis still delivers them.
_EVERY_WORKER = Exchange("gpulse.ticks", type="fanout")  # type: ignore[no-untyped-call]

assert settings.REDIS_URL is not None
# Celery's Django fixup is off: it would close the connections of a thread that runs no job, and import every view.
app = Celery("gpulse", broker=settings.REDIS_URL, fixups=[])
app.conf.update(
    task_queues=[Queue(WORK_QUEUE, _EVERY_WORKER), Queue(BENCH_QUEUE, Exchange(BENCH_QUEUE), BENCH_QUEUE)],  # type: ignore[no-untyped-call]
    task_default_queue=WORK_QUEUE,
    task_ignore_result=True,
    task_publish_retry=False,  # the next tick does the same work
    broker_connection_retry_on_startup=True,
    broker_connection_max_retries=None,
    broker_channel_error_retry=True,  # lets a worker start on a full Redis and drain it, instead of exiting
    broker_transport_options={"ack_emulation": False, "socket_connect_timeout": 5, "socket_timeout": 10},
    broker_use_ssl={"ssl_cert_reqs": ssl.CERT_REQUIRED} if settings.REDIS_URL.startswith("rediss://") else None,
    # gpulse has no task that this setting affects, but Celery warns if it is unset.
    worker_cancel_long_running_tasks_on_connection_loss=True,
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
    """Queue each waiting benchmark run.

    This job queues the run again every second until a worker claims it, so a lost message delays the run by a second.
    """
    for run_id in waiting_run_ids():
        _take_run.apply_async([run_id], queue=BENCH_QUEUE, expires=10)


def tick(seconds: float) -> None:
    _ticks.tick(seconds)


_ticks = TickDispatcher(JOBS | {offer_runs: 1}, evaluate_fleet)
_take_run = app.task(name="gpulse.take_run")(take_run)
app.task(name="gpulse.tick")(tick)
# Beat declares only the exchange. Declaring the queue would write to Redis, which fails when Redis is full.
_to_workers = {"queue": Queue(WORK_QUEUE, _EVERY_WORKER, no_declare=True), "declare": [_EVERY_WORKER]}  # type: ignore[no-untyped-call]
app.conf.beat_schedule = {
    f"every {seconds:g} s": {"task": "gpulse.tick", "args": [seconds], "schedule": seconds, "options": _to_workers}
    for seconds in _ticks.periods
}


class TakeReports(bootsteps.StartStopStep):  # type: ignore[misc]
    """Consumes the agents' report queue in a thread of the worker.

    This is not a periodic job, so that reports are stored while beat is down, and by a worker whose start-up is blocked
    by a full Redis.
    """

    thread: PeriodicThread | None = None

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

        self.thread = PeriodicThread(take_reports, POLL_SECONDS)
        self.thread.start()

    def stop(self, worker: Any) -> None:
        if self.thread:
            self.thread.stop()


class EndRuns(bootsteps.StartStopStep):  # type: ignore[misc]
    """Stops the worker's benchmark runs when the worker shuts down."""

    def stop(self, worker: Any) -> None:
        end_runs()


# A worker runs the boot step of each queue that it serves.
STEPS = {WORK_QUEUE: TakeReports, BENCH_QUEUE: EndRuns}
