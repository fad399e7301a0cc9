"""Renders this process's open pages at a fixed pace, and hands the frames to their sockets."""

import asyncio
import json
import logging
import time

from django.conf import settings
from django.utils import timezone

from gpulse.core.db.pool import pooled_connection
from gpulse.core.timeseries.store import to_ms
from gpulse.dashboard.live.rendering import PageTopic, RenderedPage, render_pages
from gpulse.dashboard.presenter import Presenter
from gpulse.dashboard.views.healthz import SELF_CHECK_SECONDS, self_monitor

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 1.0
MAX_CPU_SHARE = 0.2  # of a core; the interval is stretched if rendering would take more


class FrameSlot:
    """Holds the newest rendering for one socket, so that a slow browser skips frames instead of queueing them."""

    def __init__(self, topic: PageTopic) -> None:
        self.topic = topic
        self._page: RenderedPage | None = None
        self._times: dict[str, int] = {}
        self._sent_digest: bytes | None = None
        self._is_filled = asyncio.Event()

    def put(self, page: RenderedPage, *, evaluated_ms: int, pace_ms: int) -> None:
        self._page, self._times = page, {"evaluated_ms": evaluated_ms, "pace_ms": pace_ms}
        self.repeat()

    def repeat(self) -> None:
        """Send the newest frame again, with the current time."""
        if self._page:
            self._times["now_ms"] = to_ms(timezone.now())
            self._is_filled.set()

    async def take(self) -> str:
        """Wait for a frame and return it as JSON. It includes the page only if that differs from the last one sent."""
        await self._is_filled.wait()
        self._is_filled.clear()
        assert self._page
        status = json.dumps({**self._times, "problems": self_monitor.problems, "static_url": settings.STATIC_URL})
        if self._page.digest == self._sent_digest:
            return status
        self._sent_digest = self._page.digest
        return f"{status[:-1]}, {self._page.json_members}}}"


@pooled_connection()
def _render_round(topics: set[PageTopic]) -> tuple[dict[PageTopic, RenderedPage], int, float]:
    """Return the pages, the time of the evaluation that they show, and the CPU seconds that rendering took."""
    began, fleet = time.thread_time(), Presenter(timezone.now())
    evaluated_ms, pages = fleet.evaluated_ms, render_pages(topics, fleet)
    fleet.release_references()
    return pages, evaluated_ms, time.thread_time() - began


class LiveHub:
    """Renders each open page once a round, however many sockets show it. With no socket open, it does nothing."""

    def __init__(self) -> None:
        self.slots: set[FrameSlot] = set()
        self._has_slots = asyncio.Event()
        self._last_cpu_seconds = 0.0

    def add(self, slot: FrameSlot) -> None:
        self.slots.add(slot)
        self._has_slots.set()

    def discard(self, slot: FrameSlot) -> None:
        self.slots.discard(slot)
        if not self.slots:
            self._has_slots.clear()

    async def run(self) -> None:
        await asyncio.gather(self._publish_rounds(), self._broadcast_own_problems())

    async def _publish_rounds(self) -> None:
        while await self._has_slots.wait():
            began, interval = time.monotonic(), INTERVAL_SECONDS
            try:
                interval = await self.publish_round()
            except Exception as error:
                logger.warning("Live updates are interrupted", exc_info=error)
            await asyncio.sleep(began + interval - time.monotonic())

    async def publish_round(self) -> float:
        """Render the open pages, and return the seconds from the start of this round to the start of the next."""
        # A socket that opens during the round waits for the next, since its browser may already show newer content.
        began, slots = time.monotonic(), list(self.slots)
        pages, evaluated_ms, cpu_seconds = await asyncio.to_thread(_render_round, {slot.topic for slot in slots})
        # It takes two costly rounds in a row to slow the pace, so that one round on cold caches does not.
        interval = max(INTERVAL_SECONDS, min(cpu_seconds, self._last_cpu_seconds) / MAX_CPU_SHARE)
        self._last_cpu_seconds, seconds = cpu_seconds, time.monotonic() - began
        for slot in slots:
            if page := pages.get(slot.topic):
                slot.put(page, evaluated_ms=evaluated_ms, pace_ms=round(1000 * (max(interval, seconds) + seconds)))
        return interval

    async def _broadcast_own_problems(self) -> None:
        """Resend each socket's last frame while gpulse itself has a problem, so that the banner shows the problem.

        A new frame cannot be relied on for this, since none is rendered while the database is down.
        """
        while True:
            await asyncio.sleep(SELF_CHECK_SECONDS)
            if self_monitor.problems:
                for slot in self.slots:
                    slot.repeat()


hub = LiveHub()
