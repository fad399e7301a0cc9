"""The ASGI application: pages, the API, the live WebSocket and background jobs. `gpulse web` sets up Django first."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from channels.routing import ProtocolTypeRouter
from django.conf import settings
from django.core.asgi import get_asgi_application

from fleet.tasks import beat_for_http_ingest
from gpulse.capacity.benchmarks.supervisor import end_runs
from gpulse.capacity.benchmarks.tasks import start_waiting_runs
from gpulse.core.middleware.disconnects import shield_writes_from_disconnect
from gpulse.core.middleware.request_threads import with_reused_threads
from gpulse.core.runtime.background import PeriodicThread
from gpulse.dashboard.live.consumers import LiveConsumer
from gpulse.dashboard.live.hub import hub
from gpulse.jobs import JOBS
from gpulse.server.limits import with_request_limits


async def lifespan(
    scope: object, receive: Callable[[], Awaitable[object]], send: Callable[[Mapping[str, Any]], Awaitable[None]]
) -> None:
    """Run the web process's background work from start-up to shutdown.

    Without Redis, that includes every periodic job.
    """
    await receive()
    jobs = {beat_for_http_ingest: 1.0} | ({} if settings.REDIS_URL else JOBS | {start_waiting_runs: 1})
    threads = [PeriodicThread(job, seconds) for job, seconds in jobs.items()]
    listener = asyncio.create_task(hub.run())
    for thread in threads:
        thread.start()
    await send({"type": "lifespan.startup.complete"})
    await receive()
    for thread in threads:
        await asyncio.to_thread(thread.stop)
    await asyncio.to_thread(end_runs)
    listener.cancel()
    await send({"type": "lifespan.shutdown.complete"})


application = ProtocolTypeRouter(
    {
        "http": with_request_limits(with_reused_threads(shield_writes_from_disconnect(get_asgi_application()))),
        "websocket": LiveConsumer.as_asgi(),
        "lifespan": lifespan,
    }
)
