"""Django gives each request a thread and a database connection of its own. This makes a crowd of them take turns."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from core.body_limit import Application, Receive
from core.refusals import Message, Send, too_many

LONGEST_WAIT_SECONDS = 30
_RETRY_SECONDS = 5


class Lane:
    def __init__(self, most: int, what: str) -> None:
        self.most, self.what = most, what
        self.places = asyncio.Semaphore(most)


def take_turns(application: Application, lane_for: Callable[[Mapping[str, Any]], Lane]) -> Application:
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
                try:
                    async with asyncio.timeout(LONGEST_WAIT_SECONDS):
                        has_turn = await lane.places.acquire()
                except TimeoutError:
                    gave_up = True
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
            detail = f"gpulse works on {lane.most} {lane.what} at a time, and this one waited {LONGEST_WAIT_SECONDS} s"
            await too_many(detail, _RETRY_SECONDS).send(scope, send)

    return in_turn
