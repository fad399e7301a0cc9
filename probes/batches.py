"""Gathers the results of this process's probes on the outbound loop, and has them written together and in order."""

import asyncio
import logging
from datetime import timedelta

from gpulse.core.runtime.background import run_in_database_thread
from probes import record

logger = logging.getLogger(__name__)

_MAX_WAIT = timedelta(seconds=1)
_WRITES_PER_INTERVAL = 10  # a probe cannot be claimed again until its result is written


class _WriteBatch:
    def __init__(self, earlier: "asyncio.Task[None] | None") -> None:
        self._notes: list[record.ReplicaUpdate] = []
        self._is_due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self.is_open = True
        self.writing = asyncio.create_task(self._write(earlier))

    def add(self, note: record.ReplicaUpdate) -> None:
        self._notes.append(note)
        timing, loop = note.job.timing, asyncio.get_running_loop()
        wait = min(_MAX_WAIT, min(timing.interval, timing.probe_interval) / _WRITES_PER_INTERVAL)
        if self._timer is None or loop.time() + wait.total_seconds() < self._timer.when():
            self._timer = loop.call_later(wait.total_seconds(), self._is_due.set)

    async def _write(self, earlier: "asyncio.Task[None] | None") -> None:
        await self._is_due.wait()
        if earlier:
            await asyncio.wait([earlier])
        self.is_open = False
        try:
            await run_in_database_thread(record.write, self._notes)
        except Exception:
            logger.exception("%d results were not recorded, and their probes will be made again", len(self._notes))
        self._notes = []


_newest: _WriteBatch | None = None


def add(note: record.ReplicaUpdate) -> "asyncio.Task[None]":
    """Returns the task that writes it, which others share."""
    global _newest
    if _newest is None or _newest.writing.done():
        _newest = _WriteBatch(None)
    elif not _newest.is_open:
        _newest = _WriteBatch(_newest.writing)
    _newest.add(note)
    return _newest.writing


async def write(note: record.ReplicaUpdate) -> None:
    await asyncio.shield(add(note))
