"""Works out the state of a serverless endpoint from its queue, its workers and their logs."""

from datetime import datetime, timedelta

from endpoints.models import State
from endpoints.serverless import problems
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
    analysis = analyse_logs(endpoint.logs_during(wait), endpoint)
    status = (
        _behind_running_jobs(endpoint, wait, analysis)
        if endpoint.queue.running
        else _with_no_job_running(endpoint, wait, analysis)
    )
    if status.trouble is None:
        return status
    return _outage(status.state, problems.with_wait(status.trouble, endpoint, wait, analysis), wait.since)


def _outage(state: State, problem: PlatformProblem, since: datetime | None = None) -> Status:
    return Status(state, problem.summary, problem.cause, trouble=problem, since=since)


def _with_no_wait(endpoint: ServerlessView) -> Status:
    record, queue = endpoint.record, endpoint.queue
    if queue.max_workers == 0 and not queue.running:
        return _outage(State.DOWN, problems.no_workers_allowed())
    if endpoint.workers("unhealthy") and not (queue.running or endpoint.workers("running", "initializing", "idle")):
        analysis = analyse_logs(endpoint.details.logs, endpoint)
        return _outage(State.CRASH_LOOPING, problems.with_workers(problems.crash_loop(analysis, 0), endpoint, analysis))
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
    """Return the state that a failed or abandoned probe job shows, if any.

    That state lasts until some job completes: cancelling the probe job empties the queue, but fixes nothing.
    """
    record, job = endpoint.record, endpoint.record.probing.job
    if job is None or endpoint.probe_budget is None or (record.proven_at and record.proven_at > job.sent_at):
        return None
    if job.outcome == "failed":
        return Status(State.DEGRADED, f"the probe job failed ({job.detail or job.status}): check probe_input")
    wait = record.last_wait
    if not job.is_given_up or job.outcome == "completed" or wait is None or wait.until < job.sent_at or record.running:
        return None
    analysis = analyse_logs(endpoint.logs_during(wait), endpoint)
    problem = problems.from_log(analysis) or problems.probe_not_taken(job.give_up_at - job.sent_at)
    return _outage(State.STUCK, problems.with_wait(problem, endpoint, wait, analysis), wait.since)


def _degraded(endpoint: ServerlessView) -> Status | None:
    if endpoint.is_failing:
        failed, ended = endpoint.recent_jobs
        return Status(State.DEGRADED, f"{failed} of its last {ended} jobs failed")
    if unhealthy := endpoint.workers("unhealthy"):
        return Status(State.DEGRADED, f"it has {count_with_noun(unhealthy, 'unhealthy worker')}")
    return None


def _behind_running_jobs(endpoint: ServerlessView, wait: QueueWait, analysis: WorkerLogAnalysis) -> Status:
    """Return the state while jobs wait behind running ones, which may run for the whole execution timeout."""
    limit = timedelta(seconds=endpoint.details.setup.execution_timeout_seconds or _DEFAULT_EXECUTION_TIMEOUT_SECONDS)
    if wait.watched >= limit + endpoint.timing.stuck_after:
        return _outage(State.STUCK, problems.from_log(analysis) or problems.jobs_never_end(limit))
    return _degraded(endpoint) or _making_progress(endpoint)


def _making_progress(endpoint: ServerlessView) -> Status:
    record = endpoint.record
    reason = f"{count_with_noun(record.running, 'job')} running, and {record.waiting} waiting"
    return Status(State.SATURATED if record.waiting else State.SERVING, reason)


def _with_no_job_running(endpoint: ServerlessView, wait: QueueWait, analysis: WorkerLogAnalysis) -> Status:
    """Return the state while jobs wait and none is running."""
    timing, is_overdue = endpoint.timing, wait.watched >= endpoint.timing.stuck_after
    is_awake = bool(endpoint.workers("running", "initializing"))
    logged = (crashes_in(log, wait.since, endpoint.record.moved_at) for log in endpoint.logs_during(wait))
    crashes = max(*logged, wait.crashes if wait.crashes >= LOOP_CRASHES else 0, 0)
    if endpoint.queue.max_workers == 0:
        problem = problems.no_workers_allowed()
    elif crashes or (endpoint.workers("unhealthy") and not is_awake and (is_overdue or not endpoint.workers("idle"))):
        return _outage(State.CRASH_LOOPING, problems.crash_loop(analysis, crashes))
    elif not is_overdue and endpoint.record.moved_at == (wait.since if endpoint.workers("running") else wait.until):
        # The queue has progressed although no job is running. Short jobs often start and finish between two polls.
        return _degraded(endpoint) or _making_progress(endpoint)
    else:
        problem = _why_not_taken(endpoint, wait, analysis)
    is_loading = is_awake and problem.cause == "slow-start"
    if wait.watched >= (timing.start_timeout if is_loading else timing.stuck_after):
        return _outage(State.STUCK, problem)
    waiting = f"{count_with_noun(endpoint.queue.waiting, 'job')} waiting for {describe_duration(wait.watched)}"
    if is_loading:
        return Status(State.STARTING, f"a cold start, with {waiting}: {problem.summary}")
    return Status(State.STARTING, waiting if problem.cause == "engine-hang" else f"{waiting}: {problem.summary}")


def _why_not_taken(endpoint: ServerlessView, wait: QueueWait, analysis: WorkerLogAnalysis) -> PlatformProblem:
    if problem := problems.from_log(analysis):
        return problem
    if not endpoint.workers("running", "initializing", "idle"):
        return problems.throttled(endpoint) if endpoint.workers("throttled") else problems.no_worker(endpoint)
    is_woken = wait.is_cold_start and endpoint.workers("running") and analysis.phase is None
    if endpoint.workers("initializing") or is_woken or analysis.phase not in (None, "ready"):
        return problems.slow_start(endpoint, analysis)
    return problems.takes_no_jobs(analysis)
