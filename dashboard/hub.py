"""Keeps this process's open pages up to date. One subscription and one rendering serve every socket on a page."""

import asyncio
import json
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlsplit

from channels.db import database_sync_to_async
from channels.layers import get_channel_layer
from django.http import Http404
from django.template.loader import render_to_string
from django.urls import Resolver404, resolve
from django.utils import timezone

from core import live, vitals
from core.history.store import to_ms
from dashboard.pacing import SLOW_SECONDS, Cost, Stopwatch
from dashboard.presenter import Presenter
from dashboard.screens import Screen

logger = logging.getLogger(__name__)

# Subscribing anew now and then outlives whatever the layer forgot: an expired group, or a Redis that restarted.
_QUIET_SECONDS = 10


@dataclass(frozen=True)
class Topic:
    page: str  # a path and its query string
    allowed: tuple[tuple[str, bool], ...]


class Slot:
    """The newest frame for one socket. A browser that reads slowly skips frames instead of queueing them."""

    def __init__(self, topic: Topic) -> None:
        self.topic = topic
        self._frame = ""
        self._is_filled = asyncio.Event()

    def put(self, frame: str) -> None:
        self._frame = frame
        self._is_filled.set()

    async def take(self) -> str:
        await self._is_filled.wait()
        self._is_filled.clear()
        return self._frame


def is_live_page(page: str) -> bool:
    try:
        return isinstance(resolve(unquote(urlsplit(page).path)).kwargs.get("screen"), Screen)
    except (Resolver404, ValueError):
        return False


@dataclass(frozen=True)
class Frame:
    title: str
    html: str
    now_ms: int
    evaluated_ms: int
    cost: Cost

    def as_text(self, pace_ms: int) -> str:
        times = {"now_ms": self.now_ms, "evaluated_ms": self.evaluated_ms, "pace_ms": pace_ms}
        return json.dumps({**times, "title": self.title, "html": self.html})


def render_frames(topics: Iterable[Topic]) -> dict[Topic, Frame]:
    fleet, evaluated_at = Presenter(timezone.now()), vitals.last_beat(vitals.EVALUATION)
    frames = {}
    for topic in topics:
        stopwatch, address = Stopwatch(), urlsplit(topic.page)
        arguments = dict(resolve(unquote(address.path)).kwargs)
        screen: Screen = arguments.pop("screen")
        try:
            title, html = screen.render(fleet, dict(parse_qsl(address.query)), arguments, dict(topic.allowed))
        except Http404:
            title, html = "Not found", render_to_string("screens/gone.html")
        except Exception:
            logger.exception("Rendering %r failed; its browsers will say that they are stale", topic.page)
            continue
        evaluated_ms = to_ms(evaluated_at) if evaluated_at else 0
        frames[topic] = Frame(title, html, to_ms(timezone.now()), evaluated_ms, stopwatch.read())
    return frames


class Hub:
    """Slow pages have a lane of their own, so that quick ones do not wait for them. Each lane rests after its work."""

    def __init__(self) -> None:
        self.slots: set[Slot] = set()
        self._slow: set[Topic] = set()
        self._has_changed = {False: asyncio.Event(), True: asyncio.Event()}  # by whether the lane is the slow one

    def add(self, slot: Slot) -> None:
        self.slots.add(slot)
        self._wake()

    def _wake(self) -> None:
        for event in self._has_changed.values():
            event.set()

    async def run(self) -> None:
        live.listen_on(asyncio.get_running_loop())
        try:
            await asyncio.gather(self._listen(), self._publish(is_slow=False), self._publish(is_slow=True))
        finally:
            live.listen_on(None)

    async def _listen(self) -> None:
        layer = get_channel_layer()
        while True:
            try:
                channel = await layer.new_channel()
                await layer.group_add(live.GROUP, channel)
                try:
                    while await asyncio.wait_for(layer.receive(channel), _QUIET_SECONDS):
                        self._wake()
                finally:
                    await layer.group_discard(live.GROUP, channel)
            except TimeoutError:
                self._wake()
            except Exception as error:
                logger.warning("Live updates are interrupted: %s", error)
                await asyncio.sleep(2)

    async def _publish(self, *, is_slow: bool) -> None:
        # A thread of its own: the one that Channels shares also signs sockets in.
        thread = ThreadPoolExecutor(1, "live-pages")
        render = database_sync_to_async(render_frames, thread_sensitive=False, executor=thread)
        while await self._has_changed[is_slow].wait():
            self._has_changed[is_slow].clear()
            wanted = {slot.topic for slot in self.slots}
            self._slow &= wanted
            if topics := wanted & self._slow if is_slow else wanted - self._slow:
                try:
                    frames = await render(topics)
                except Exception as error:
                    logger.warning("Live updates are interrupted: %s", error)
                    continue
                await asyncio.sleep(self._hand_out(frames, is_slow).rest_seconds)

    def _hand_out(self, frames: dict[Topic, Frame], is_slow: bool) -> Cost:
        """Moves topics between the lanes, and gives the cost of those that stay in this one."""
        whole = Cost.total(frame.cost for frame in frames.values())
        texts = {topic: frame.as_text(whole.pace_ms) for topic, frame in frames.items()}
        for slot in self.slots:
            if slot.topic in texts:
                slot.put(texts[slot.topic])
        if is_slow:
            # They leave together: one may seem quick only because another loaded the fleet for it.
            if whole.seconds < SLOW_SECONDS / 2:
                self._slow -= frames.keys()
            return whole
        self._slow |= {topic for topic, frame in frames.items() if frame.cost.seconds > SLOW_SECONDS}
        return Cost.total(frame.cost for topic, frame in frames.items() if topic not in self._slow)


hub = Hub()
