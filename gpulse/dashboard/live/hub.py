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

# Subscribing anew now and then outlives whatever the layer forgot: an expired group, or a Redis that restarted.
_RESUBSCRIBE_SECONDS = 10


class FrameSlot:
    """The newest frame for one socket. A browser that reads slowly skips frames instead of queueing them."""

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
        await self._is_filled.wait()
        self._is_filled.clear()
        assert self._newest
        frame, pace_ms = self._newest
        text, self._sent = frame.as_text(pace_ms, has=self._sent), frame.content
        troubles = self_monitor.troubles
        return f'{text[:-1]}, "troubles": {json.dumps(troubles)}}}' if troubles else text

    def repeat(self) -> None:
        if self._newest:
            self.put(replace(self._newest[0], now_ms=to_ms(timezone.now())), self._newest[1])


class _RenderLane:
    def __init__(self) -> None:
        self.has_work = asyncio.Event()
        self.has_news = False  # otherwise only pages that have just been opened need a frame
        self.opened: set[PageTopic] = set()
        self.contents: dict[PageTopic, RenderedPage] = {}
        self.budget = CpuBudget()

    def next_round(self, wanted: set[PageTopic]) -> set[PageTopic]:
        """A page that has just been opened is rendered anew, so that its socket brings nothing older than it shows."""
        self.contents = {topic: self.contents[topic] for topic in wanted - self.opened if topic in self.contents}
        topics = wanted if self.has_news else wanted & self.opened
        self.has_news, self.opened = False, set()
        self.has_work.clear()
        return topics


def _render_round(
    topics: Iterable[PageTopic], earlier: Mapping[PageTopic, RenderedPage]
) -> tuple[RenderCost, dict[PageTopic, LiveFrame]]:
    """What reading the fleet cost, which is no one page's doing, and the frames."""
    patience = RequestPriority()
    patience.give_way()
    stopwatch, fleet = Stopwatch(), Presenter(timezone.now(), is_for_updates=True)
    fleet.catch_up()
    reading, frames = stopwatch.read(), dict[PageTopic, LiveFrame]()
    for topic in topics:
        patience.give_way()
        frames |= render_frames([topic], fleet, earlier)
    fleet.release_references()
    return reading, frames


class LiveHub:
    """Slow pages have a lane of their own, so that quick ones do not wait for them. Each lane has a budget."""

    def __init__(self) -> None:
        self.slots: set[FrameSlot] = set()
        self._slow: set[PageTopic] = set()
        self._lanes = {False: _RenderLane(), True: _RenderLane()}  # by whether it is the slow one

    def add(self, slot: FrameSlot) -> None:
        self.slots.add(slot)
        lane = self._lanes[slot.topic in self._slow]
        lane.opened.add(slot.topic)
        lane.has_work.set()

    def _wake(self) -> None:
        for lane in self._lanes.values():
            lane.has_news = True
            lane.has_work.set()

    async def run(self) -> None:
        live_updates.listen_on(asyncio.get_running_loop())
        try:
            lanes = (self._publish(is_slow=False), self._publish(is_slow=True))
            await asyncio.gather(self._listen(), self._tell_troubles(), *lanes)
        finally:
            live_updates.listen_on(None)

    async def _tell_troubles(self) -> None:
        """While Redis or the database is away, no new frame comes to carry the news."""
        told: tuple[str, ...] = ()
        while True:
            await asyncio.sleep(SELF_CHECK_SECONDS)
            if told or self_monitor.troubles:
                told = self_monitor.troubles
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
        # A thread of its own: the one that Channels shares also signs sockets in.
        thread = ThreadPoolExecutor(1, "live-pages")
        render = database_sync_to_async(_render_round, thread_sensitive=False, executor=thread)
        lane = self._lanes[is_slow]
        while await lane.has_work.wait():
            wanted = {slot.topic for slot in self.slots}
            self._slow &= wanted
            topics = lane.next_round(wanted & self._slow if is_slow else wanted - self._slow)
            # With no socket open it still follows the fleet for a while, so that the next page need not read it all.
            if topics or (recent_viewers.is_near and not is_slow):
                try:
                    reading, frames = await render(topics, lane.contents)
                except Exception as error:
                    logger.warning("Live updates are interrupted: %s", error)
                    continue
                lane.contents |= {topic: frame.content for topic, frame in frames.items()}
                await asyncio.sleep(lane.budget.rest_after(self._hand_out(frames, reading, is_slow)))

    def _hand_out(self, frames: dict[PageTopic, LiveFrame], reading: RenderCost, is_slow: bool) -> RenderCost:
        """Moves topics between the lanes, and gives the cost of those that stay in this one."""
        whole = RenderCost.total([reading, *(frame.cost for frame in frames.values())])
        for slot in self.slots:
            if frame := frames.get(slot.topic):
                slot.put(frame, whole.pace_ms)
        if is_slow:
            self._slow -= {topic for topic, frame in frames.items() if frame.is_new and frame.cost.slowness < 0.5}
            return whole
        self._slow |= {topic for topic, frame in frames.items() if frame.cost.slowness > 1}
        return RenderCost.total([reading, *(frame.cost for topic, frame in frames.items() if topic not in self._slow)])


hub = LiveHub()
