"""Reads job and worker counts from `/health`, the one route that every API key may read."""

from enum import Enum, auto

from gpulse.clients.http import Client
from gpulse.clients.platforms.base import PlatformError, QueueCounts
from gpulse.clients.platforms.fetch import get, json_of, unexpected_response
from gpulse.clients.platforms.settings import RunPodSettings

TITLE = "RunPod"
WORKER_STATES = ("running", "initializing", "idle", "throttled", "unhealthy")


class QueueSymptom(Enum):
    """A sign of a problem in the queue's counts, which decides how often worker logs are fetched."""

    NONE = auto()
    NO_JOB_FINISHING = auto()  # also seen on a healthy endpoint during a long job
    FAILURES = auto()
    NO_JOB_STARTING = auto()


def count_field(source: object, *names: str) -> int | None:
    """Return the value of the first of these fields that is a non-negative integer."""
    values = (source.get(name) for name in names) if isinstance(source, dict) else ()
    return next((value for value in values if type(value) is int and 0 <= value < 2**53), None)


async def read_health(client: Client, settings: RunPodSettings) -> QueueCounts:
    response = await get(client, f"{settings.api_url}/{settings.endpoint_id}/health", TITLE)
    if response.status == 404:
        raise PlatformError(f"{TITLE} has no endpoint with a queue by that id (status 404)")
    body = json_of(response, TITLE, "API key")
    jobs, workers = body.get("jobs"), body.get("workers")
    waiting, running = count_field(jobs, "inQueue"), count_field(jobs, "inProgress")
    if waiting is None or running is None:
        raise unexpected_response(TITLE)
    counts = {state: count_field(workers, state) for state in WORKER_STATES}
    # `ready` is another name for `idle`.
    counts["idle"] = counts["idle"] or count_field(workers, "ready", "idle")
    return QueueCounts(
        waiting=waiting,
        running=running,
        completed=count_field(jobs, "completed"),
        failed=count_field(jobs, "failed"),
        retried=count_field(jobs, "retried"),
        workers={state: number for state, number in counts.items() if number is not None},
    )


def queue_symptom(queue: QueueCounts, before: QueueCounts | None) -> QueueSymptom:
    is_unchanged = before is None or (before.waiting and queue.completed == before.completed)
    if queue.waiting and is_unchanged and not queue.running:
        return QueueSymptom.NO_JOB_STARTING
    has_failed = before and ((queue.failed or 0) > (before.failed or 0) or (queue.retried or 0) > (before.retried or 0))
    if has_failed or queue.workers.get("unhealthy"):
        return QueueSymptom.FAILURES
    return QueueSymptom.NO_JOB_FINISHING if queue.waiting and is_unchanged else QueueSymptom.NONE
