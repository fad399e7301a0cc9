"""The event loop on which a process delivers notifications, and the thread in which that loop uses the database."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from django.db import InterfaceError, OperationalError

from gpulse.core.runtime.background import reconnecting

logger = logging.getLogger(__name__)
P = ParamSpec("P")
R = TypeVar("R")

_loop: asyncio.AbstractEventLoop | None = None
_loop_lock = threading.Lock()
# One thread, so that results are written in the order in which they were seen.
_database_thread = ThreadPoolExecutor(1, thread_name_prefix="database")
# Each lookup holds a thread for as long as a DNS server does not respond.
_RESOLVER_THREADS = 64
_OUTAGE_SECONDS = 60


def submit(work: Coroutine[Any, Any, None]) -> Future[None]:
    """Start `work` on the loop, and return at once."""
    global _loop
    with _loop_lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            _loop.set_default_executor(ThreadPoolExecutor(_RESOLVER_THREADS, thread_name_prefix="resolver"))
            threading.Thread(target=_loop.run_forever, name="notifications", daemon=True).start()
    future = asyncio.run_coroutine_threadsafe(work, _loop)
    future.add_done_callback(_log_failure)
    return future


def _log_failure(future: Future[None]) -> None:
    if not future.cancelled() and (error := future.exception()) and threading.main_thread().is_alive():
        logger.error("A delivery failed", exc_info=error)


async def run_in_database_thread(function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Call `function` in the database thread, retrying through a short outage.

    A delivery whose result is never written stays claimed until its lease expires, so the retries are worth the wait.
    """

    def attempt() -> Awaitable[R]:
        try:
            return asyncio.wrap_future(_database_thread.submit(lambda: reconnecting(function, *args, **kwargs)))
        except RuntimeError:  # the process is exiting, so nothing can be recorded; the delivery's lease will expire
            raise asyncio.CancelledError from None

    give_up_at = time.monotonic() + _OUTAGE_SECONDS
    while time.monotonic() < give_up_at:
        with suppress(OperationalError, InterfaceError):
            return await attempt()
        await asyncio.sleep(1)
    return await attempt()
