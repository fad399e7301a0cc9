"""Django gives each request a thread and a database connection of its own. This makes a crowd of them take turns."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from gpulse.core.middleware.body_limit import Application, Receive
from gpulse.core.middleware.limit_responses import Message, Send, too_many_requests

_RETRY_SECONDS = 5


class ConcurrencyLimit:
    def __init__(
        self, most: int, what: str, wait_seconds: float, on_refusal: Callable[[], None] = lambda: None
    ) -> None:
        self.most, self.what, self.wait_seconds, self.on_refusal = most, what, wait_seconds, on_refusal
        self.places = asyncio.Semaphore(most)


def limit_concurrency(
    application: Application, lane_for: Callable[[Mapping[str, Any]], ConcurrencyLimit]
) -> Application:
    """A turn lasts from the end of the body to the start of the answer, so a slow client holds none."""

    async def in_turn(scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        lane = lane_for(scope)
        has_turn = gave_up = False

        def end_turn() -> None:
            nonlocal has_turn
            if has_turn:
                has_turn = False
                lane.places.release()

        async def receive_and_wait() -> Message:
            nonlocal has_turn, gave_up
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                must_wait = lane.places.locked()
                try:
                    async with asyncio.timeout(lane.wait_seconds):
                        has_turn = await lane.places.acquire()
                except TimeoutError:
                    gave_up = True
                if gave_up or (must_wait and await _has_disconnected(receive)):
                    return {"type": "http.disconnect"}
            return message

        async def end_and_send(message: Message) -> None:
            end_turn()
            await send(message)

        try:
            await application(scope, receive_and_wait, end_and_send)
        finally:
            end_turn()
        if gave_up:
            lane.on_refusal()
            detail = f"gpulse works on {lane.most} {lane.what} at a time, and this one waited {lane.wait_seconds:g} s"
            await too_many_requests(detail, _RETRY_SECONDS).send(scope, send)

    return in_turn


async def _has_disconnected(receive: Receive) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(0):
            return bool((await receive())["type"] == "http.disconnect")
    return False
