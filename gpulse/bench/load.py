"""Sends one batch of requests on schedule, and measures whether the client's event loop keeps up."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from gpulse.bench.prompts import Prompt
from gpulse.bench.request_record import RequestRecord

_TICK_SECONDS = 0.02

Send = Callable[[Prompt, RequestRecord], Awaitable[None]]


@dataclass
class Batch:
    """The requests of one run or sweep step. It is updated in place, so it can be read mid-run or after a cancel."""

    total: int
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    start: float = field(default_factory=time.perf_counter)
    seconds: float = 0
    cpu_seconds: float = 0
    records: list[RequestRecord] = field(default_factory=list)
    lags_seconds: list[float] = field(default_factory=list)
    completed: int = 0
    failed: int = 0
    output_tokens: int = 0

    @property
    def in_flight(self) -> int:
        return len(self.records) - self.completed - self.failed

    @property
    def is_partial(self) -> bool:
        return self.completed + self.failed < self.total


async def send_batch(
    batch: Batch, due_seconds: Sequence[float], prompts: Iterator[Prompt], send: Send, max_concurrency: int | None
) -> None:
    slots = asyncio.Semaphore(max_concurrency or batch.total)

    async def send_one(prompt: Prompt, record: RequestRecord) -> None:
        await send(prompt, record)
        slots.release()
        if record.succeeded:
            batch.completed += 1
            batch.output_tokens += record.output_tokens
        else:
            batch.failed += 1

    cpu_before = time.thread_time()
    watch = asyncio.create_task(_watch_lag(batch.lags_seconds))
    try:
        async with asyncio.TaskGroup() as requests:
            for offset, prompt in zip(due_seconds, prompts, strict=False):
                due_at = batch.start + offset
                # Sleep even if the request is already due, so that responses that have arrived are read first.
                await asyncio.sleep(max(due_at - time.perf_counter(), 0))
                await slots.acquire()
                now = time.perf_counter()
                record = RequestRecord(prompt.input_tokens, prompt.output_tokens, due_at, now, now, now)
                batch.records.append(record)
                requests.create_task(send_one(prompt, record))
    finally:
        watch.cancel()
        batch.seconds, batch.cpu_seconds = time.perf_counter() - batch.start, time.thread_time() - cpu_before


async def _watch_lag(lags_seconds: list[float]) -> None:
    while True:
        before = time.perf_counter()
        await asyncio.sleep(_TICK_SECONDS)
        lags_seconds.append(max(time.perf_counter() - before - _TICK_SECONDS, 0))
