"""Limits how many requests run at once, since each takes a thread and a database connection. The others queue."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from gpulse.core.middleware.body_limit import Application, Receive
from gpulse.core.middleware.limit_responses import Message, Send, too_many_requests

_RETRY_SECONDS = 5


class ConcurrencyLimit:
    """The slots that one kind of request shares, and how long a request may wait for a slot."""

    def __init__(
        self, max_concurrent: int, kind: str, wait_seconds: float, on_timeout: Callable[[], None] = lambda: None
    ) -> None:
        self.max_concurrent = max_concurrent
        self.kind = kind
        self.wait_seconds = wait_seconds
        self.on_timeout = on_timeout
        self.slots = asyncio.Semaphore(max_concurrent)


def limit_concurrency(
    application: Application, limit_for: Callable[[Mapping[str, Any]], ConcurrencyLimit]
) -> Application:
    """Make each request wait for a slot, and respond with 429 if it waits too long.

    A slot is held from the end of the request's body to the start of the response, so a slow client holds none.
    """

    async def limited(scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        limit = limit_for(scope)
        has_slot = timed_out = False

        def release_slot() -> None:
            nonlocal has_slot
            if has_slot:
                has_slot = False
                limit.slots.release()

        async def receive_and_wait() -> Message:
            nonlocal has_slot, timed_out
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                must_wait = limit.slots.locked()
                try:
                    async with asyncio.timeout(limit.wait_seconds):
                        has_slot = await limit.slots.acquire()
                except TimeoutError:
                    timed_out = True
                if timed_out or (must_wait and await _has_disconnected(receive)):
                    return {"type": "http.disconnect"}
            return message

        async def release_and_send(message: Message) -> None:
            release_slot()
            await send(message)

        try:
            await application(scope, receive_and_wait, release_and_send)
        finally:
            release_slot()
        if timed_out:
            limit.on_timeout()
            capacity = f"{limit.max_concurrent} {limit.kind}"
            detail = f"gpulse handles {capacity} at a time, and this one waited {limit.wait_seconds:g} s"
            await too_many_requests(detail, _RETRY_SECONDS).send(scope, send)

    return limited


async def _has_disconnected(receive: Receive) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(0):
            return bool((await receive())["type"] == "http.disconnect")
    return False
