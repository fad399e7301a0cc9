"""What the hub renders, and what a socket is sent."""

import asyncio
import json
import weakref
from dataclasses import replace
from datetime import timedelta

import pytest
from django.template import Context, Template

from gpulse.alerts.incidents import acknowledgements
from gpulse.dashboard.live import hub as live_hub
from gpulse.dashboard.live.hub import FrameSlot, LiveHub
from gpulse.dashboard.live.rendering import PageTopic, RenderedPage, render_pages
from gpulse.dashboard.presenter import Presenter
from tests.support.rig import gpu, process

HOME = PageTopic("/", ())


def put(slot, html):
    slot.put(page := RenderedPage("a title", html), evaluated_ms=0, pace_ms=7)
    return page


@pytest.fixture
def fleet(rig):
    for number in (1, 2):
        node = rig.node(f"gpu-{number}")
        node.gpus = [gpu(f"GPU-{number}", [process(70, node.launch())])]
        rig.endpoint(f"chat-{number}", f"gpu-{number}:8000")
    rig.run(20)
    return rig


def test_a_page_differs_when_what_it_shows_changes_and_not_when_only_its_ages_do(fleet, monkeypatch):
    monkeypatch.setattr("django.utils.timezone.now", lambda: fleet.now)
    fleet.configure(pending=timedelta(0))
    node = fleet.nodes[0]
    node.gpus[0] = replace(node.gpus[0], status="lost")
    fleet.run(10)
    [incident] = fleet.open("gpu-lost")
    topics = [PageTopic(page, ()) for page in ("/nodes/gpu-1", "/nodes/gpu-2", "/nodes", "/incidents")]

    def changed_by(change):
        before = render_pages(topics, Presenter(fleet.now))
        change()
        fleet.now += timedelta(seconds=1)
        after = render_pages(topics, Presenter(fleet.now))
        return {topic.page for topic in topics if before[topic].digest != after[topic].digest}

    assert changed_by(lambda: None) == set()
    assert changed_by(fleet.nodes[1].send) == {"/nodes/gpu-2", "/nodes"}
    assert changed_by(lambda: acknowledgements.acknowledge(incident, "ada", fleet.now)) == {
        "/nodes/gpu-1",
        "/incidents",
    }
    assert changed_by(fleet.nodes[1].row.delete) == {"/nodes/gpu-2", "/nodes"}


def test_a_cached_include_sees_only_the_values_that_are_its_key():
    template = Template('{% cached_include "parts/param_errors.html" param_errors=errors %}')
    errors = ["first"]
    assert "first" in template.render(Context({"errors": errors}))
    errors[0] = "<second>"
    assert "&lt;second&gt;" in template.render(Context({"errors": errors}))
    assert "first" not in Template('{% cached_include "parts/param_errors.html" %}').render(
        Context({"param_errors": ["first"]})
    )


def test_a_socket_is_sent_a_page_once_and_then_only_the_times():
    async def read():
        slot, messages = FrameSlot(HOME), []
        for renderings in (["first"], ["first"], ["skipped", "second"], ["second"], ["first"]):
            for html in renderings:
                put(slot, html)
            messages.append(json.loads(await slot.take()))
        return messages

    messages = asyncio.run(read())
    assert [message.get("html") for message in messages] == ["first", None, "second", None, "first"]
    assert {message["pace_ms"] for message in messages} == {7}


def test_a_socket_that_does_not_read_holds_only_its_newest_frame():
    slot, held = FrameSlot(HOME), weakref.WeakSet()
    for number in range(50):
        held.add(put(slot, str(number)))
    assert [page.html for page in held] == ["49"]


def test_the_pace_slows_only_while_rounds_are_costly(monkeypatch):
    costs = [0.1, 2, 0.1, 0.9, 0.9, 0.1]
    monkeypatch.setattr(live_hub, "_render_round", lambda topics: ({}, 0, costs.pop(0)))
    hub = LiveHub()
    assert [asyncio.run(hub.publish_round()) for _ in range(6)] == pytest.approx([1, 1, 1, 1, 4.5, 1])


def test_a_page_is_rendered_once_for_all_its_sockets_and_nothing_is_rendered_without_one(monkeypatch):
    rounds = []

    def render(topics):
        rounds.append(list(topics))
        return {topic: RenderedPage("a title", "the page") for topic in topics}, 0, 0

    async def watch():
        hub, slots = LiveHub(), [FrameSlot(HOME), FrameSlot(HOME)]
        running = asyncio.create_task(hub.run())
        await asyncio.sleep(0.02)
        assert rounds == []
        for slot in slots:
            hub.add(slot)
        for slot in slots:
            assert "the page" in await slot.take()
            hub.discard(slot)
        await asyncio.sleep(0.02)
        running.cancel()

    monkeypatch.setattr(live_hub, "INTERVAL_SECONDS", 0.005)
    monkeypatch.setattr(live_hub, "_render_round", render)
    asyncio.run(asyncio.wait_for(watch(), 30))
    assert rounds[0] == [HOME] and [] not in rounds
