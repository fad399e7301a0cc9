"""A crash at the very start of a silence is sent afterwards only if something is still broken."""

from datetime import timedelta

import pytest

from tests.support.engine_process import OOM_LOG
from tests.support.pods import serve, stop


@pytest.fixture
def silence(operator):
    def silence_chat():
        wanted = {"endpoint": "chat", "duration": "2m"}
        assert operator.post("/api/v1/silences", wanted, content_type="application/json").status_code == 201

    return silence_chat


def test_a_pod_killed_in_the_first_second_of_a_silence_pages_nobody(rig, pager, pods, silence):
    rig.now = rig.now.replace(microsecond=500_000)  # Kubernetes rounds the time of the exit down
    pod = pods.add()
    rig.run(60)
    silence()
    stop(pod.restart(137, "OOMKilled"))
    rig.run(60)
    serve(pod)
    rig.run(150)
    assert pager.heard() == []


@pytest.mark.parametrize("loading", [30, 140])
def test_a_crash_just_before_a_silence_is_not_sent_once_it_is_over(rig, pager, chat, silence, loading):
    chat.exit(OOM_LOG)
    chat.start()
    rig.run(1, step=1)
    silence()
    rig.run(loading)
    chat.serve()
    rig.run(180)
    assert pager.heard() == []


def test_a_crash_just_before_a_maintenance_window_is_not_sent_once_it_is_over(rig, pager, chat):
    rig.run(59 - rig.now.second, step=1)
    start = f"{rig.now + timedelta(minutes=1):%H:%M}"
    rig.configure(maintenance=[{"name": "patching", "start": start, "duration": "3m"}])
    chat.restart(rig, OOM_LOG)
    rig.run(240)
    assert pager.heard() == []


def test_a_crash_just_before_a_silence_is_sent_after_it_if_the_endpoint_is_still_down(rig, pager, chat, silence):
    chat.exit(OOM_LOG)
    rig.run(1, step=1)
    silence()
    rig.run(180)
    assert pager.heard() == [("oom-restart", "open")]


def test_a_crash_after_a_silence_is_sent(rig, pager, chat, silence):
    silence()
    rig.run(130)
    chat.restart(rig, OOM_LOG)
    assert pager.heard() == [("oom-restart", "open")]
