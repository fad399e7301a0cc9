import asyncio
import json
import re
import threading
import weakref
from datetime import timedelta

import pytest

from gpulse.alerts.incidents import acknowledgements
from gpulse.common.versioned_cache import VersionedCache
from gpulse.dashboard.live import hub as live_hub
from gpulse.dashboard.live.hub import FrameSlot, LiveHub
from gpulse.dashboard.live.pacing import CpuBudget, RenderCost
from gpulse.dashboard.live.rendering import MAX_REUSE, LiveFrame, PageTopic, RenderedPage, render_frames
from gpulse.dashboard.presenter import Presenter
from tests.support.rig import gpu, process

FREE = RenderCost(0, 0)


def frame_of(html, cost=FREE):
    return LiveFrame(RenderedPage("a title", html, None, None), 0, 0, cost, is_new=True)


class Browsers:
    """Pages that stay open on the rig's fleet."""

    def __init__(self, rig, *pages):
        self.rig, self.topics, self.contents = rig, [PageTopic(page, ()) for page in pages], {}
        self.update()

    def update(self):
        """The pages that were rendered."""
        frames = render_frames(self.topics, Presenter(self.rig.now, is_for_updates=True), self.contents)
        self.contents = {topic: frames[topic].content for topic in self.topics}
        return {topic.page for topic, frame in frames.items() if frame.is_new}

    def out_of_date(self):
        fresh = render_frames(self.topics, Presenter(self.rig.now))
        return [one.page for one in self.topics if ageless(fresh[one].content.html) != ageless(self.contents[one].html)]


def ageless(html):
    """Browsers keep ages counting, and "Unknown for" is one too."""
    return re.sub(r"(<time [^>]*>|Unknown for</dt><dd>)[^<]*", r"\1", html)


@pytest.fixture
def fleet(rig):
    for number in (1, 2):
        node = rig.node(f"gpu-{number}")
        node.gpus = [gpu(f"GPU-{number}", [process(70, node.launch())])]
        rig.endpoint(f"chat-{number}", f"gpu-{number}:8000")
    rig.run(20)
    return rig


def test_a_report_renders_only_the_pages_that_show_its_node(fleet):
    pages = ("/nodes/gpu-1", "/nodes/gpu-2", "/endpoints/chat-1", "/endpoints/chat-2", "/incidents")
    browsers = Browsers(fleet, *pages)
    fleet.now += timedelta(seconds=1)
    assert browsers.update() == set()
    fleet.nodes[0].send()
    assert browsers.update() == {"/nodes/gpu-1", "/endpoints/chat-1"}
    fleet.now += MAX_REUSE
    assert browsers.update() == set(pages)


def test_a_page_that_is_not_rendered_again_is_still_true(fleet):
    fleet.configure(pending=timedelta(0))
    node, server = fleet.nodes[0], fleet.servers["http://gpu-1:8000"]
    node.gpus[0] = node.gpus[0].model_copy(update={"status": "lost"})
    fleet.run(10)
    [incident] = fleet.open("gpu-lost")
    browsers = Browsers(fleet, "/nodes/gpu-1", "/endpoints/chat-1", "/incidents", f"/incidents/{incident.pk}")

    def wait(seconds):
        for _ in range(0, seconds, 5):
            fleet.run(5)
            browsers.update()
            assert browsers.out_of_date() == []

    for act in (
        lambda: acknowledgements.add_note(incident, acknowledgements.IncidentNote(text="looking"), "ada", fleet.now),
        lambda: acknowledgements.acknowledge(incident, "ada", fleet.now),
        lambda: fleet.endpoint("chat-1", "gpu-1:8000", labels={"team": "search"}),
    ):
        act()
        assert browsers.update() and browsers.out_of_date() == []
    server.close_port()
    wait(20)
    node.is_reporting = False
    wait(50)
    assert "not reporting" in browsers.contents[browsers.topics[0]].html
    node.row.delete()
    assert "/nodes/gpu-1" in browsers.update() and browsers.out_of_date() == []


def test_a_socket_is_sent_a_page_once_and_then_only_the_times():
    async def read():
        slot, first, second = FrameSlot(PageTopic("/", ())), frame_of("first"), frame_of("second")
        messages = []
        for frames in ([first], [first], [second, second], [second]):
            for frame in frames:
                slot.put(frame, 7)
            messages.append(json.loads(await slot.take()))
        return messages

    messages = asyncio.run(read())
    assert [message.get("html") for message in messages] == ["first", None, "second", None]
    assert [message["pace_ms"] for message in messages] == [7] * 4


def test_a_socket_that_does_not_read_holds_only_its_newest_frame():
    slot, held = FrameSlot(PageTopic("/", ())), weakref.WeakSet()
    slot.put(frame_of("read"), 0)
    asyncio.run(slot.take())
    for number in range(50):
        frame = frame_of(str(number))
        held.add(frame.content)
        slot.put(frame, 0)
    assert [content.html for content in held] == ["49"]


def test_a_lane_rests_only_once_it_is_past_its_share_for_a_while():
    now = [100.0]
    budget = CpuBudget(lambda: now[0])

    def round_of(seconds):
        now[0] += seconds
        rest = budget.sleep_after(RenderCost(seconds, seconds))
        now[0] += max(rest, 1 - seconds)
        return rest

    assert [round_of(seconds) for seconds in (0.2, 0.6, 0.1, 0.1, 0.2, 0.2)] == [0] * 6
    assert [round_of(0.5) for _ in range(9)][-1] == pytest.approx(1.5)


def test_a_quick_page_on_a_busy_machine_is_not_slow():
    costs = (
        RenderCost(seconds=1, cpu_seconds=0.02),
        RenderCost(seconds=0.4, cpu_seconds=0.4),
        RenderCost(seconds=5, cpu_seconds=0.02),
    )
    assert [cost.slowness > 1 for cost in costs] == [False, True, True]


def test_a_memo_keeps_one_version_of_a_key_and_a_bounded_number_of_keys():
    memo = VersionedCache(2)
    asked = [("a", 1, "first"), ("a", 1, "unused"), ("a", 2, "second"), ("b", 1, "b"), ("c", 1, "c"), ("a", 2, "anew")]
    found = [memo.get(key, version, lambda value=value: value) for key, version, value in asked]
    assert (found, len(memo)) == (["first", "first", "second", "b", "c", "anew"], 2)


@pytest.mark.django_db(transaction=True)
def test_a_quick_page_does_not_wait_for_a_slow_one(monkeypatch):
    quick, slow = FrameSlot(PageTopic("/quick", ())), FrameSlot(PageTopic("/slow", ()))
    may_finish, has_begun = threading.Event(), threading.Event()

    def render(topics, earlier):
        if slow.topic in topics:
            has_begun.set()
            may_finish.wait()
        return FREE, {one: frame_of(one.page, RenderCost(9 if one == slow.topic else 0, 0)) for one in topics}

    async def watch():
        hub = LiveHub()
        running = asyncio.create_task(hub.run())
        may_finish.set()
        hub.add(slow)
        assert '"pace_ms": 18000' in await slow.take()
        may_finish.clear()
        has_begun.clear()
        try:
            hub.add(slow)
            await asyncio.to_thread(has_begun.wait, 20)
            hub.add(quick)
            return await quick.take()
        finally:
            may_finish.set()
            running.cancel()

    monkeypatch.setattr(live_hub, "_render_round", render)
    assert "/quick" in asyncio.run(asyncio.wait_for(watch(), 30))
