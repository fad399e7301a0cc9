"""The RunPod serverless adapter. None of a poll's requests wakes a worker."""

from gpulse.clients.access import Access
from gpulse.clients.http import Client
from gpulse.clients.platforms.base import PlatformSnapshot, PollContext
from gpulse.clients.platforms.runpod.details import RunPodDetails
from gpulse.clients.platforms.runpod.health import queue_symptom, read_health
from gpulse.clients.platforms.runpod.management import ManagementApi
from gpulse.clients.platforms.runpod.worker_logs import terminations
from gpulse.clients.platforms.settings import RunPodSettings
from gpulse.diagnosis.changes import ConfigFormat


class RunPod:
    name = "runpod"
    title = "RunPod"
    holds_requests = True

    async def read(self, poll: PollContext[RunPodSettings]) -> PlatformSnapshot:
        earlier = poll.earlier
        async with Client(Access(poll.secret)) as client:
            queue = await read_health(client, poll.settings)
            before = earlier.queue if earlier else None
            details = RunPodDetails.model_validate(earlier.memo if earlier else {})
            await ManagementApi(client, poll, details).update(
                queue_symptom(queue, before), has_changed=before is None or before.workers != queue.workers
            )
        queue.min_workers, queue.max_workers = details.setup.min_workers, details.setup.max_workers
        is_queue_stuck = bool(queue.waiting and not queue.running)
        fresh = [log for log in details.logs if log.at == poll.now]
        return PlatformSnapshot(
            queue=queue,
            terminations=[
                termination for log in fresh for termination in terminations(log, is_queue_stuck=is_queue_stuck)
            ],
            form=ConfigFormat.RUNPOD,
            notes=details.notes,
            memo=details.model_dump(mode="json", exclude_defaults=True),
        )
