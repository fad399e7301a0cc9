"""Answers agents' requests in batches, ahead of Django's request handling.

A request through Django's middleware, with a thread and a transaction of its own, costs ten times as much as its report
does. Here one thread handles all the requests that arrived while it was busy, so the cost of each falls as the load
rises. No middleware is needed, since a report is authenticated by its signature.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from django.core.handlers.asgi import ASGIHandler
from django.http import HttpResponse

from fleet.api.agent_routes import respond_to_envelopes
from fleet.ingest.availability import http_ingest
from fleet.ingest.reports import open_envelope
from gpulse.core.db.outages import classify_outage
from gpulse.core.middleware.body_limit import Receive, Send
from gpulse.core.runtime.background import reconnecting
from gpulse.protocol.envelope import REPORT_PATH

logger = logging.getLogger(__name__)


class ReportBatcher:
    """ASGI middleware that serves the report route itself, and passes every other request to Django.

    If a batch fails, its requests go to Django too, which retries each and responds to an outage as for any route.
    """

    def __init__(self, django: ASGIHandler) -> None:
        self._django: Any = django
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="reports")
        self._waiting: deque[tuple[bytes, Future[HttpResponse | None]]] = deque()

    async def __call__(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        if scope["path"] != REPORT_PATH or scope["method"] != "POST" or scope["query_string"]:
            await self._django(scope, receive, send)
        elif (body := await _read_body(receive)) is not None:
            future: Future[HttpResponse | None] = Future()
            self._waiting.append((body, future))
            self._thread.submit(self._respond_to_waiting)
            if response := await asyncio.wrap_future(future):
                await self._django.send_response(response, send)
            else:
                await self._django(scope, _replaying(body, receive), send)

    def _respond_to_waiting(self) -> None:
        waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
        batch = [(body, future) for body, future in waiting if future.set_running_or_notify_cancel()]
        responses: list[HttpResponse | None] = [None] * len(batch)
        try:
            with http_ingest.storing_batch():
                responses[:] = reconnecting(respond_to_envelopes, [open_envelope(body) for body, _ in batch])
        except Exception as error:
            if not classify_outage(error):
                logger.exception("A batch of reports failed, so each is tried alone")
        for (_, future), response in zip(batch, responses, strict=True):
            future.set_result(response)


async def _read_body(receive: Receive) -> bytes | None:
    """Return the request's body, or None if the client disconnected or a limit rejected the request."""
    chunks = []
    while (message := await receive())["type"] == "http.request":
        chunks.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(chunks)
    return None


def _replaying(body: bytes, receive: Receive) -> Receive:
    """Return a `receive` that gives the body again."""
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Mapping[str, Any]:
        return unread.pop() if unread else await receive()

    return replay
