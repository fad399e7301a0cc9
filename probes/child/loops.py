"""Runs the parent's calls on event loops, where a hung endpoint holds a socket and nothing else."""

import asyncio
import logging
import pickle
import socket
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import probes.child.requests  # noqa: F401  # loaded now, since an import during a probe would delay it
from probes.child.messages import MAX_DELAY, Call, Calls, Events

logger = logging.getLogger(__name__)

_RESOLVER_THREADS = 64  # each lookup holds a thread for as long as a DNS server does not respond
_HUNG_SECONDS = 60  # the parent gives up sooner, so this matters only if the parent has died


class _Loop:
    """An event loop in a thread of its own."""

    def __init__(self, events: deque[tuple[int, bytes | None]]) -> None:
        self._events = events
        self._tasks: dict[int, asyncio.Task[None]] = {}  # asyncio itself keeps only weak references to tasks
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_RESOLVER_THREADS))
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def start(self, calls: dict[int, Call]) -> None:
        """Schedule the calls. This waits for the loop, so the parent gets no reply while the loop is hung."""

        async def create_tasks() -> None:
            self._tasks |= {number: asyncio.create_task(self._run(number, call)) for number, call in calls.items()}

        asyncio.run_coroutine_threadsafe(create_tasks(), self._loop).result(_HUNG_SECONDS)

    async def _run(self, number: int, call: Call) -> None:
        try:
            await asyncio.sleep(min(call.start_at - datetime.now(UTC), MAX_DELAY).total_seconds())
            async for event in call.run():
                self._events.append((number, pickle.dumps(event)))
        except Exception:
            logger.exception("The %s failed", call.description)
        finally:
            self._events.append((number, None))
            del self._tasks[number]


def serve(parent: socket.socket) -> None:
    """Start each batch of calls that the parent sends, and reply with the events since the previous batch.

    Generation probes have a loop to themselves, so no token waits while a metrics page or a list of pods is parsed.
    """
    events: deque[tuple[int, bytes | None]] = deque()
    token_loop, other_loop, requests = _Loop(events), _Loop(events), parent.makefile("rb")
    while True:
        pickled_calls: Calls = pickle.load(requests)
        calls: dict[int, Call] = {}
        for number, pickled in pickled_calls.items():
            try:
                calls[number] = pickle.loads(pickled)
            except Exception:
                logger.exception("A call cannot be read")
                events.append((number, None))
        token_loop.start({number: call for number, call in calls.items() if call.times_tokens})
        other_loop.start({number: call for number, call in calls.items() if not call.times_tokens})
        reply: Events = [events.popleft() for _ in range(len(events))]
        parent.sendall(pickle.dumps(reply))
