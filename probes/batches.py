"""Collects the results of this process's probes on the outbound event loop, and writes them in batches, in order."""

import asyncio
import logging
from datetime import timedelta

from gpulse.core.runtime.background import run_in_database_thread
from probes import record

logger = logging.getLogger(__name__)

_MAX_WAIT = timedelta(seconds=1)
_WRITES_PER_INTERVAL = 10  # write often, since a probe cannot be claimed again until its result is written


class _WriteBatch:
    def __init__(self, earlier: "asyncio.Task[None] | None") -> None:
        self._updates: list[record.ReplicaUpdate] = []
        self._is_due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self.is_open = True
        self.writing = asyncio.create_task(self._write(earlier))

    def add(self, update: record.ReplicaUpdate) -> None:
        self._updates.append(update)
        timing, loop = update.job.timing, asyncio.get_running_loop()
        wait = min(_MAX_WAIT, min(timing.interval, timing.probe_interval) / _WRITES_PER_INTERVAL)
        if self._timer is None or loop.time() + wait.total_seconds() < self._timer.when():
            self._timer = loop.call_later(wait.total_seconds(), self._is_due.set)

    async def _write(self, earlier: "asyncio.Task[None] | None") -> None:
        await self._is_due.wait()
        if earlier:
            await asyncio.wait([earlier])
        self.is_open = False
        try:
            await run_in_database_thread(record.write, self._updates)
        except Exception:
            logger.exception("%d results were not recorded, and their probes will be made again", len(self._updates))
        self._updates = []


_newest: _WriteBatch | None = None


def add(update: record.ReplicaUpdate) -> "asyncio.Task[None]":
    """Queue the update, and return the task that will write its whole batch."""
    global _newest
    if _newest is None or _newest.writing.done():
        _newest = _WriteBatch(None)
    elif not _newest.is_open:
        _newest = _WriteBatch(_newest.writing)
    _newest.add(update)
    return _newest.writing


async def write(update: record.ReplicaUpdate) -> None:
    """Queue the update, and wait until it is written."""
    await asyncio.shield(add(update))
