"""Reuses the threads of finished requests, and with them their database connections.

By default Django starts a thread and connects for each request, which costs more than most requests do.
"""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

from asgiref.sync import ThreadSensitiveContext
from django.db import connections

from gpulse.core.middleware.body_limit import Application, Receive
from gpulse.core.middleware.limit_responses import Send
from gpulse.core.runtime.foreground import foreground

MAX_IDLE_THREADS = 4


def keep_connections() -> None:
    """Make this server process's database connections persistent. A dead one is replaced before a request uses it."""
    connections.settings["default"].update(CONN_HEALTH_CHECKS=True)


def with_reused_threads(application: Application) -> Application:
    idle: list[ThreadPoolExecutor] = []

    async def on_a_thread(scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        thread = idle.pop() if idle else ThreadPoolExecutor(1, "request")
        is_kept = False
        try:
            with foreground.busy() if scope["method"] == "GET" else nullcontext():
                async with ThreadSensitiveContext(executor=thread):
                    await application(scope, receive, send)
            # A view keeps running after its client disconnects. Wait for it here, so that the next request does not
            # have to.
            await asyncio.wrap_future(thread.submit(int))
            is_kept = len(idle) < MAX_IDLE_THREADS
        finally:
            if is_kept:
                idle.append(thread)
            else:
                thread.submit(connections.close_all)
                thread.shutdown(wait=False)

    return on_a_thread
