"""The state of a serverless endpoint, from its queue, its workers and their logs."""

from datetime import datetime, timedelta

from endpoints.models import State
from endpoints.serverless import problems as troubles
from endpoints.serverless.queue_record import QueueWait
from endpoints.serverless.view import ServerlessView, count_with_noun
from endpoints.serverless.worker_logs import WorkerLogAnalysis, analyse_logs, crashes_in
from endpoints.state.status import Status
from gpulse.clients.platforms.base import PlatformProblem
from gpulse.clients.platforms.runpod.worker_logs import LOOP_CRASHES
from gpulse.common.durations import describe_duration

_DEFAULT_EXECUTION_TIMEOUT_SECONDS = 600


def queue_status(endpoint: ServerlessView) -> Status:
    wait = endpoint.record.wait
    if wait is None:
        return _with_no_wait(endpoint)
    shown = analyse_logs(endpoint.logs_during(wait), endpoint)
    status = (
        _behind_running_jobs(endpoint, wait, shown)
        if endpoint.queue.running
        else _with_no_job_running(endpoint, wait, shown)
    )
    if status.trouble is None:
        return status
    return _outage(status.state, troubles.with_wait(status.trouble, endpoint, wait, shown), wait.since)


def _outage(state: State, trouble: PlatformProblem, since: datetime | None = None) -> Status:
    return Status(state, trouble.summary, trouble.cause, trouble=trouble, since=since)


def _with_no_wait(endpoint: ServerlessView) -> Status:
    record, queue = endpoint.record, endpoint.queue
    if queue.max_workers == 0 and not queue.running:
        return _outage(State.DOWN, troubles.no_workers_allowed())
    if endpoint.workers("unhealthy") and not (queue.running or endpoint.workers("running", "initializing", "idle")):
        shown = analyse_logs(endpoint.details.logs, endpoint)
        return _outage(State.CRASH_LOOPING, troubles.with_workers(troubles.crash_loop(shown, 0), endpoint, shown))
    if status := _by_probe_job(endpoint) or _degraded(endpoint):
        return status
    if record.running:
        return Status(State.SERVING, f"{count_with_noun(record.running, 'job')} running, and none waiting")
    if endpoint.billed_workers:
        return Status(State.SERVING, f"no job, and {count_with_noun(endpoint.billed_workers, 'warm worker')}")
    if endpoint.workers("initializing"):
        return Status(State.SCALED_TO_ZERO, "no job and no warm worker; one is being prepared")
    if endpoint.billed_workers is None:
        return Status(State.UNKNOWN, "it has no job, and RunPod does not say how many workers run")
    return Status(State.SCALED_TO_ZERO, "no job and no warm worker: the next job will wait for a cold start")


def _by_probe_job(endpoint: ServerlessView) -> Status | None:
    """Its verdict stands until a job completes. Cancelling it empties the queue, which mends nothing."""
    record, job = endpoint.record, endpoint.record.probing.job
    if job is None or endpoint.allowance is None or (record.proven_at and record.proven_at > job.sent_at):
        return None
    if job.outcome == "failed":
        return Status(State.DEGRADED, f"our probe job failed ({job.detail or job.status}): check probe_input")
    wait = record.last_wait
    if not job.is_given_up or job.outcome == "completed" or wait is None or wait.until < job.sent_at or record.running:
        return None
    shown = analyse_logs(endpoint.logs_during(wait), endpoint)
    trouble = troubles.from_log(shown) or troubles.probe_not_taken(job.give_up_at - job.sent_at)
    return _outage(State.STUCK, troubles.with_wait(trouble, endpoint, wait, shown), wait.since)


def _degraded(endpoint: ServerlessView) -> Status | None:
    if endpoint.is_failing:
        failed, ended = endpoint.recent_jobs
        return Status(State.DEGRADED, f"{failed} of its last {ended} jobs failed")
    if unhealthy := endpoint.workers("unhealthy"):
        return Status(State.DEGRADED, f"it has {count_with_noun(unhealthy, 'unhealthy worker')}")
    return None


def _behind_running_jobs(endpoint: ServerlessView, wait: QueueWait, shown: WorkerLogAnalysis) -> Status:
    """A job may run for as long as RunPod lets it."""
    limit = timedelta(seconds=endpoint.details.setup.execution_timeout_seconds or _DEFAULT_EXECUTION_TIMEOUT_SECONDS)
    if wait.watched >= limit + endpoint.timing.stuck_after:
        return _outage(State.STUCK, troubles.from_log(shown) or troubles.jobs_never_end(limit))
    return _degraded(endpoint) or _making_progress(endpoint)


def _making_progress(endpoint: ServerlessView) -> Status:
    record = endpoint.record
    reason = f"{count_with_noun(record.running, 'job')} running, and {record.waiting} waiting"
    return Status(State.SATURATED if record.waiting else State.SERVING, reason)


def _with_no_job_running(endpoint: ServerlessView, wait: QueueWait, shown: WorkerLogAnalysis) -> Status:
    timing, is_overdue = endpoint.timing, wait.watched >= endpoint.timing.stuck_after
    is_awake = bool(endpoint.workers("running", "initializing"))
    logged = (crashes_in(log, wait.since, endpoint.record.moved_at) for log in endpoint.logs_during(wait))
    crashes = max(*logged, wait.crashes if wait.crashes >= LOOP_CRASHES else 0, 0)
    if endpoint.queue.max_workers == 0:
        trouble = troubles.no_workers_allowed()
    elif crashes or (endpoint.workers("unhealthy") and not is_awake and (is_overdue or not endpoint.workers("idle"))):
        return _outage(State.CRASH_LOOPING, troubles.crash_loop(shown, crashes))
    elif not is_overdue and endpoint.record.moved_at == (wait.since if endpoint.workers("running") else wait.until):
        return _degraded(endpoint) or _making_progress(endpoint)  # short jobs are rarely caught while they run
    else:
        trouble = _why_not_taken(endpoint, wait, shown)
    is_loading = is_awake and trouble.cause == "slow-start"
    if wait.watched >= (timing.start_timeout if is_loading else timing.stuck_after):
        return _outage(State.STUCK, trouble)
    waiting = f"{count_with_noun(endpoint.queue.waiting, 'job')} waiting for {describe_duration(wait.watched)}"
    if is_loading:
        return Status(State.STARTING, f"a cold start, with {waiting}: {trouble.summary}")
    return Status(State.STARTING, waiting if trouble.cause == "engine-hang" else f"{waiting}: {trouble.summary}")


def _why_not_taken(endpoint: ServerlessView, wait: QueueWait, shown: WorkerLogAnalysis) -> PlatformProblem:
    if trouble := troubles.from_log(shown):
        return trouble
    if not endpoint.workers("running", "initializing", "idle"):
        return troubles.throttled(endpoint) if endpoint.workers("throttled") else troubles.no_worker(endpoint)
    is_woken = wait.is_cold_start and endpoint.workers("running") and shown.phase is None
    if endpoint.workers("initializing") or is_woken or shown.phase not in (None, "ready"):
        return troubles.slow_start(endpoint, shown)
    return troubles.takes_no_jobs(shown)
