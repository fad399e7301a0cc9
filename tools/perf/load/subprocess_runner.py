"""Runs a part of the load in its own process, so that no other part delays its responses."""

import asyncio
import multiprocessing
import operator
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from multiprocessing.managers import BaseManager
from typing import Any, TypeVar

T = TypeVar("T")
SPAWN = multiprocessing.get_context("spawn")


class _Manager(BaseManager):
    pass


_Manager.register("call", operator.call)


@contextmanager
def run_in_subprocess(kind: Callable[..., T], *arguments: Any) -> Iterator[T]:
    """Create the object in a new process, and yield a proxy with its public methods."""
    with _Manager(ctx=SPAWN) as manager:
        yield manager.call(kind, *arguments)  # type: ignore[attr-defined]


class Loop:
    """An event loop on a thread, for callers that are not asynchronous."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
