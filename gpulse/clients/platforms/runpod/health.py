"""The counts of jobs and workers, from the one route that every key may read."""

from enum import Enum, auto

from gpulse.clients.http import Client
from gpulse.clients.platforms.base import PlatformError, Queue
from gpulse.clients.platforms.fetch import get, json_of, not_understood
from gpulse.clients.platforms.settings import RunPodSettings

TITLE = "RunPod"
WORKER_STATES = ("running", "initializing", "idle", "throttled", "unhealthy")


class Concern(Enum):
    NONE = auto()
    NOTHING_ENDS = auto()  # as behind any long job
    FAILURES = auto()
    NOTHING_TAKEN = auto()


def count(holder: object, *names: str) -> int | None:
    """The first of these fields that holds a count."""
    values = (holder.get(name) for name in names) if isinstance(holder, dict) else ()
    return next((value for value in values if type(value) is int and 0 <= value < 2**53), None)


async def read_health(client: Client, settings: RunPodSettings) -> Queue:
    answer = await get(client, f"{settings.api_url}/{settings.endpoint_id}/health", TITLE)
    if answer.status == 404:
        raise PlatformError(f"{TITLE} has no endpoint with a queue by that id (status 404)")
    body = json_of(answer, TITLE, "API key")
    jobs, workers = body.get("jobs"), body.get("workers")
    waiting, running = count(jobs, "inQueue"), count(jobs, "inProgress")
    if waiting is None or running is None:
        raise not_understood(TITLE)
    counts = {state: count(workers, state) for state in WORKER_STATES}
    # `ready` is another name for `idle`.
    counts["idle"] = counts["idle"] or count(workers, "ready", "idle")
    return Queue(
        waiting=waiting,
        running=running,
        completed=count(jobs, "completed"),
        failed=count(jobs, "failed"),
        retried=count(jobs, "retried"),
        workers={state: number for state, number in counts.items() if number is not None},
    )


def concern_about(queue: Queue, before: Queue | None) -> Concern:
    is_still = before is None or (before.waiting and queue.completed == before.completed)
    if queue.waiting and is_still and not queue.running:
        return Concern.NOTHING_TAKEN
    has_failed = before and ((queue.failed or 0) > (before.failed or 0) or (queue.retried or 0) > (before.retried or 0))
    if has_failed or queue.workers.get("unhealthy"):
        return Concern.FAILURES
    return Concern.NOTHING_ENDS if queue.waiting and is_still else Concern.NONE
