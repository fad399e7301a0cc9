"""Keeps this process's open pages up to date. One subscription and one rendering serve every socket on a page."""

import asyncio
import json
import logging
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from channels.db import database_sync_to_async
from channels.layers import get_channel_layer
from django.utils import timezone

from gpulse.core.runtime import live_updates
from gpulse.core.timeseries.store import to_ms
from gpulse.dashboard.live.pacing import CpuBudget, RenderCost, RequestPriority, Stopwatch, recent_viewers
from gpulse.dashboard.live.rendering import LiveFrame, RenderedPage, render_frames
from gpulse.dashboard.live.rendering import PageTopic as PageTopic
from gpulse.dashboard.live.rendering import is_live_page as is_live_page
from gpulse.dashboard.presenter import Presenter
from gpulse.dashboard.views.healthz import SELF_CHECK_SECONDS, self_monitor

logger = logging.getLogger(__name__)

# Subscribe again after this long without a message, in case the group has expired or Redis has restarted.
_RESUBSCRIBE_SECONDS = 10


class FrameSlot:
    """Holds the newest frame for one socket, so that a slow browser skips frames instead of queueing them."""

    def __init__(self, topic: PageTopic) -> None:
        self.topic = topic
        self._newest: tuple[LiveFrame, int] | None = None
        self._sent: RenderedPage | None = None
        self._is_filled = asyncio.Event()

    def put(self, frame: LiveFrame, pace_ms: int) -> None:
        self._newest = frame, pace_ms
        if self._sent is not frame.content:
            self._sent = None
        self._is_filled.set()

    async def take(self) -> str:
        """Wait for a frame and return it as JSON, with gpulse's own problems if there are any."""
        await self._is_filled.wait()
        self._is_filled.clear()
        assert self._newest
        frame, pace_ms = self._newest
        text, self._sent = frame.as_text(pace_ms, already_sent=self._sent), frame.content
        problems = self_monitor.problems
        return f'{text[:-1]}, "problems": {json.dumps(problems)}}}' if problems else text

    def repeat(self) -> None:
        """Send the newest frame again, with the current time."""
        if self._newest:
            self.put(replace(self._newest[0], now_ms=to_ms(timezone.now())), self._newest[1])


class _RenderLane:
    """A lane: one rendering thread, with its pending work, its last renderings and its CPU budget."""

    def __init__(self) -> None:
        self.has_work = asyncio.Event()
        self.has_changes = False  # otherwise only pages that have just been opened need a frame
        self.opened: set[PageTopic] = set()
        self.contents: dict[PageTopic, RenderedPage] = {}
        self.budget = CpuBudget()

    def next_round(self, subscribed: set[PageTopic]) -> set[PageTopic]:
        """Return the pages to render now.

        A page that was just opened is always rendered afresh, so that its socket never sends content older than the
        browser already shows.
        """
        self.contents = {topic: self.contents[topic] for topic in subscribed - self.opened if topic in self.contents}
        topics = subscribed if self.has_changes else subscribed & self.opened
        self.has_changes, self.opened = False, set()
        self.has_work.clear()
        return topics


def _render_round(
    topics: Iterable[PageTopic], previous: Mapping[PageTopic, RenderedPage]
) -> tuple[RenderCost, dict[PageTopic, LiveFrame]]:
    """Render the pages. Return the cost of reading the fleet, which no single page is charged for, and the frames."""
    priority = RequestPriority()
    priority.yield_to_requests()
    stopwatch, fleet = Stopwatch(), Presenter(timezone.now(), is_for_updates=True)
    fleet.preload()
    read_cost, frames = stopwatch.read(), dict[PageTopic, LiveFrame]()
    for topic in topics:
        priority.yield_to_requests()
        frames |= render_frames([topic], fleet, previous)
    fleet.release_references()
    return read_cost, frames


class LiveHub:
    """Renders the open pages whenever the fleet changes, and hands the frames to their sockets.

    Slow pages are rendered in a separate lane, so that fast pages do not wait for them. Each lane has a CPU budget.
    """

    def __init__(self) -> None:
        self.slots: set[FrameSlot] = set()
        self._slow: set[PageTopic] = set()
        self._lanes = {False: _RenderLane(), True: _RenderLane()}  # keyed by is_slow

    def add(self, slot: FrameSlot) -> None:
        self.slots.add(slot)
        lane = self._lanes[slot.topic in self._slow]
        lane.opened.add(slot.topic)
        lane.has_work.set()

    def _wake(self) -> None:
        for lane in self._lanes.values():
            lane.has_changes = True
            lane.has_work.set()

    async def run(self) -> None:
        live_updates.listen_on(asyncio.get_running_loop())
        try:
            lanes = (self._publish(is_slow=False), self._publish(is_slow=True))
            await asyncio.gather(self._listen(), self._broadcast_own_problems(), *lanes)
        finally:
            live_updates.listen_on(None)

    async def _broadcast_own_problems(self) -> None:
        """Resend each socket's last frame while gpulse itself has a problem, so that the banner shows the problem.

        A new frame cannot be relied on for this, since none is rendered while Redis or the database is down.
        """
        last_sent: tuple[str, ...] = ()
        while True:
            await asyncio.sleep(SELF_CHECK_SECONDS)
            if last_sent or self_monitor.problems:
                last_sent = self_monitor.problems
                for slot in self.slots:
                    slot.repeat()

    async def _listen(self) -> None:
        layer = get_channel_layer()
        while True:
            try:
                channel = await layer.new_channel()
                await layer.group_add(live_updates.GROUP, channel)
                try:
                    while await asyncio.wait_for(layer.receive(channel), _RESUBSCRIBE_SECONDS):
                        self._wake()
                finally:
                    await layer.group_discard(live_updates.GROUP, channel)
            except TimeoutError:
                self._wake()
            except Exception as error:
                logger.warning("Live updates are interrupted: %s", error)
                self._wake()  # so that open pages stop showing states that are no longer confirmed
                await asyncio.sleep(2)

    async def _publish(self, *, is_slow: bool) -> None:
        # Render on a separate thread, because Channels' shared thread also authenticates new sockets.
        thread = ThreadPoolExecutor(1, "live-pages")
        render = database_sync_to_async(_render_round, thread_sensitive=False, executor=thread)
        lane = self._lanes[is_slow]
        while await lane.has_work.wait():
            subscribed = {slot.topic for slot in self.slots}
            self._slow &= subscribed
            topics = lane.next_round(subscribed & self._slow if is_slow else subscribed - self._slow)
            # Keep reading the fleet for a while with no socket open, so that the next page load finds warm caches.
            if topics or (recent_viewers.any_recent and not is_slow):
                try:
                    read_cost, frames = await render(topics, lane.contents)
                except Exception as error:
                    logger.warning("Live updates are interrupted: %s", error)
                    continue
                lane.contents |= {topic: frame.content for topic, frame in frames.items()}
                await asyncio.sleep(lane.budget.sleep_after(self._distribute(frames, read_cost, is_slow)))

    def _distribute(self, frames: dict[PageTopic, LiveFrame], read_cost: RenderCost, is_slow: bool) -> RenderCost:
        """Hand out the frames and move pages between the lanes. Return the cost to charge to this lane."""
        total_cost = RenderCost.total([read_cost, *(frame.cost for frame in frames.values())])
        for slot in self.slots:
            if frame := frames.get(slot.topic):
                slot.put(frame, total_cost.pace_ms)
        if is_slow:
            self._slow -= {topic for topic, frame in frames.items() if frame.is_new and frame.cost.slowness < 0.5}
            return total_cost
        self._slow |= {topic for topic, frame in frames.items() if frame.cost.slowness > 1}
        return RenderCost.total(
            [read_cost, *(frame.cost for topic, frame in frames.items() if topic not in self._slow)]
        )


hub = LiveHub()
