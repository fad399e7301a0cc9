"""Makes each kind of request in the probe process, and yields its events."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime, timedelta

from gpulse.clients.generation_probe import Generation
from gpulse.clients.health_check import HealthCheck
from gpulse.clients.http import Fault
from probes.child.messages import Event, Finished, Interrupted, Sent, StillWaiting
from probes.child.suspend_detector import SuspendDetector


async def run_check(check: Callable[[], Awaitable[HealthCheck]]) -> AsyncIterator[Event]:
    with SuspendDetector() as detector:
        started_at, result = datetime.now(UTC), await check()
        yield _interruption(detector) or Finished(result, started_at, datetime.now(UTC))


async def run_generation(generate: Callable[..., Awaitable[Generation]], pause: timedelta) -> AsyncIterator[Event]:
    """Send one generation probe. Report each `pause` in which it gets no token, so that a stall shows early."""
    yield Sent()
    with SuspendDetector() as detector:
        sent_at, text_came = datetime.now(UTC), asyncio.Event()
        probe = asyncio.ensure_future(generate(on_text=text_came.set))
        while True:
            await asyncio.wait([probe], timeout=pause.total_seconds())
            at = datetime.now(UTC)
            if (interruption := _interruption(detector)) or probe.done():
                break
            if not text_came.is_set():
                yield StillWaiting(sent_at, at)
            text_came.clear()
    probe.cancel()
    if interruption or probe.result().fault == Fault.OFFLINE:
        yield interruption or Interrupted(sent_at, at)
    else:
        yield Finished(probe.result(), sent_at, at)


async def run_poll(poll: Callable[[], Awaitable[object]], *failures: type[Exception]) -> AsyncIterator[Event]:
    """Poll a platform or an exporter. An exception of one of the `failures` types is reported as the result."""
    started_at = datetime.now(UTC)
    try:
        result = await poll()
    except failures as failure:
        result = failure
    yield Finished(result, started_at, datetime.now(UTC))


def _interruption(detector: SuspendDetector) -> Interrupted | None:
    suspended_at = detector.suspended_at
    return Interrupted(datetime.fromtimestamp(suspended_at, UTC), datetime.now(UTC)) if suspended_at else None
