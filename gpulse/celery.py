"""The Celery app of distributed mode, and a worker's jobs. `gpulse worker` and `gpulse beat` set up Django first."""

import ssl
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

from celery import Celery
from django.conf import settings
from django.utils import timezone
from kombu.entity import Exchange, Queue
from kombu.exceptions import OperationalError
from redis import RedisError

from fleet.ingest.availability import QUEUE_UNAVAILABLE
from fleet.ingest.backlog import queue_depth
from fleet.ingest.queue import POLL_SECONDS, ReportQueue
from fleet.ingest.reports import heartbeat_name
from fleet.models import Transport
from gpulse.capacity.benchmarks.supervisor import end_runs, start_run
from gpulse.capacity.benchmarks.tasks import waiting_run_ids
from gpulse.core import heartbeats
from gpulse.core.runtime.background import PeriodicThread, RetriedJob
from gpulse.jobs import HOUSEKEEPING_JOBS, LEADER_JOBS, WORKER_JOBS
from gpulse.server.beat import MonotonicScheduler
from gpulse.server.liveness_files import NOTE_SECONDS, LivenessFile
from gpulse.server.scheduler import Scheduler

WORK_QUEUE = "gpulse.work"  # never the report queue: see fleet/ingest/queue.py
BENCH_QUEUE = "gpulse.bench"
# The leader runs a housekeeping job by itself once beat's task for the job is this late.
_BEAT_GRACE_SECONDS = 15
# Beat's tasks are broadcast and never stored, so they do not pile up, and a full Redis still delivers them.
_EVERY_WORKER = Exchange("gpulse.ticks", type="fanout")  # type: ignore[no-untyped-call]

assert settings.REDIS_URL is not None
# Celery's Django fixup is off: it would close the connections of a thread that runs no job, and import every view.
app = Celery("gpulse", broker=settings.REDIS_URL, fixups=[])
app.conf.update(
    task_queues=[Queue(WORK_QUEUE, _EVERY_WORKER), Queue(BENCH_QUEUE, Exchange(BENCH_QUEUE), BENCH_QUEUE)],  # type: ignore[no-untyped-call]
    task_default_queue=WORK_QUEUE,
    task_ignore_result=True,
    task_publish_retry=False,  # every task is sent again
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
# Tasks do their database work in this thread, so that a hung database does not block Celery's consumer.
_task_thread = ThreadPoolExecutor(1, "celery-tasks")


def take_run(run_id: int) -> None:
    def start_offered_run() -> None:
        start_run(run_id)

    _task_thread.submit(RetriedJob(start_offered_run).attempt)


def run_housekeeping(name: str) -> None:
    for job in HOUSEKEEPING_JOBS:
        if job.__name__ == name:
            _scheduler().run_now(job)
    _task_thread.submit(RetriedJob(_record_beat).attempt)


def _record_beat() -> None:
    heartbeats.beat(heartbeats.CELERY_BEAT, timezone.now())


_take_run = app.task(name="gpulse.take_run")(take_run)
_run_housekeeping = app.task(name="gpulse.run_housekeeping")(run_housekeeping)
# Beat declares only the exchange. Declaring the queue would write to Redis, which fails when Redis is full.
_to_workers = {"queue": Queue(WORK_QUEUE, _EVERY_WORKER, no_declare=True), "declare": [_EVERY_WORKER]}  # type: ignore[no-untyped-call]
app.conf.beat_schedule = {
    job.__name__: {"task": _run_housekeeping.name, "args": [job.__name__], "schedule": seconds, "options": _to_workers}
    for job, seconds in HOUSEKEEPING_JOBS.items()
}


def offer_runs() -> None:
    """Queue each waiting benchmark run.

    This job queues the run again every second until a worker claims it, so a lost message delays the run by a second.
    """
    for run_id in waiting_run_ids():
        try:
            _take_run.apply_async([run_id], queue=BENCH_QUEUE, expires=10)
        except OperationalError as error:  # Celery's wrapper, which the log filter would not know for an outage
            raise error.__cause__ if isinstance(error.__cause__, RedisError) else error from None


@cache
def _scheduler() -> Scheduler:
    assert settings.REDIS_URL is not None
    queue, heartbeat = ReportQueue(settings.REDIS_URL), heartbeat_name(Transport.CELERY)
    heartbeats.record_interruption(heartbeat)

    def take_reports() -> None:
        try:
            queue.take_reports()
        except Exception as error:
            heartbeats.record_interruption(heartbeat)
            if isinstance(error, RedisError):
                heartbeats.beat(QUEUE_UNAVAILABLE, timezone.now())
            raise
        LivenessFile.REPORTS_TAKEN.note()

    def note_health() -> None:
        if _scheduler().is_healthy:
            LivenessFile.JOBS_RUN.note()

    housekeeping = {job: seconds + _BEAT_GRACE_SECONDS for job, seconds in HOUSEKEEPING_JOBS.items()}
    return Scheduler(
        WORKER_JOBS | {take_reports: POLL_SECONDS, note_health: 1}, LEADER_JOBS | housekeeping | {offer_runs: 1}
    )


def _note_bench_health() -> None:
    waiting_run_ids()  # raises unless the database responds
    if queue_depth() is not None:
        LivenessFile.BENCH_READY.note()


@contextmanager
def worker_jobs(queues: list[str]) -> Iterator[None]:
    """Run the jobs of a worker that serves these queues. They do not wait for Celery to connect to Redis."""
    jobs = _scheduler() if WORK_QUEUE in queues else PeriodicThread(_note_bench_health, NOTE_SECONDS)
    LivenessFile.forget_worker()
    jobs.start()
    try:
        yield
    finally:
        jobs.stop()
        end_runs()
