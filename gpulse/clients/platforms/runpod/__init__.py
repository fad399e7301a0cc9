"""RunPod serverless. Nothing that is read here wakes a worker."""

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

    async def read(self, reading: PollContext[RunPodSettings]) -> PlatformSnapshot:
        earlier = reading.earlier
        async with Client(Access(reading.secret)) as client:
            queue = await read_health(client, reading.settings)
            before = earlier.queue if earlier else None
            details = RunPodDetails.model_validate(earlier.memo if earlier else {})
            await ManagementApi(client, reading, details).update(
                queue_symptom(queue, before), has_changed=before is None or before.workers != queue.workers
            )
        queue.min_workers, queue.max_workers = details.setup.min_workers, details.setup.max_workers
        is_held_up = bool(queue.waiting and not queue.running)
        fresh = [log for log in details.logs if log.at == reading.now]
        return PlatformSnapshot(
            queue=queue,
            terminations=[one for log in fresh for one in terminations(log, is_held_up=is_held_up)],
            form=ConfigFormat.RUNPOD,
            notes=details.notes,
            memo=details.model_dump(mode="json", exclude_defaults=True),
        )
