"""The ASGI application: pages, the API, the live WebSocket and background jobs. `gpulse web` sets up Django first."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from channels.routing import ProtocolTypeRouter
from django.conf import settings

from fleet.api.report_batches import ReportBatcher
from fleet.tasks import beat_for_http_ingest
from gpulse.capacity.benchmarks.supervisor import end_runs
from gpulse.capacity.benchmarks.tasks import start_waiting_runs
from gpulse.dashboard.live.consumers import LiveConsumer
from gpulse.dashboard.live.hub import hub
from gpulse.jobs import HOUSEKEEPING_JOBS, LEADER_JOBS, WORKER_JOBS
from gpulse.server.limits import with_request_limits
from gpulse.server.request_handler import RequestHandler
from gpulse.server.scheduler import Scheduler


async def lifespan(
    scope: object, receive: Callable[[], Awaitable[object]], send: Callable[[Mapping[str, Any]], Awaitable[None]]
) -> None:
    """Run the web process's background work from start-up to shutdown.

    Without Redis, that includes every periodic job.
    """
    await receive()
    if settings.REDIS_URL:
        scheduler = Scheduler({beat_for_http_ingest: 1})
    else:
        jobs = WORKER_JOBS | {beat_for_http_ingest: 1, start_waiting_runs: 1}
        scheduler = Scheduler(jobs, LEADER_JOBS | HOUSEKEEPING_JOBS)
    listener = asyncio.create_task(hub.run())
    scheduler.start()
    await send({"type": "lifespan.startup.complete"})
    await receive()
    await asyncio.to_thread(scheduler.stop)
    await asyncio.to_thread(end_runs)
    listener.cancel()
    await send({"type": "lifespan.shutdown.complete"})


application = ProtocolTypeRouter(
    {
        "http": with_request_limits(ReportBatcher(RequestHandler())),
        "websocket": LiveConsumer.as_asgi(),
        "lifespan": lifespan,
    }
)
