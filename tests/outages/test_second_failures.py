"""A failure that follows another, whose incident is still open."""

import pytest

from tests.support.engine_process import BAD_FLAG_LOG, CLEAN_LOG, OOM_LOG, EngineProcess
from tests.support.pods import serve, stop


@pytest.fixture
def mended(rig, chat):
    """An engine that looped on a bad flag, was fixed, and has served for two minutes."""
    chat.exit(CLEAN_LOG)
    for _ in range(4):
        chat.start(flags={"max-model-len": "999999"})
        rig.run(20)
        chat.exit(BAD_FLAG_LOG)
        rig.run(10)
    chat.start()
    rig.run(20)
    chat.serve()
    rig.run(120)
    return chat


@pytest.mark.parametrize("last_words", [OOM_LOG, BAD_FLAG_LOG, CLEAN_LOG, []])
def test_an_engine_that_dies_for_good_after_a_crash_loop_pages_once(rig, pager, mended, last_words):
    before = len(pager.pages)
    mended.exit(last_words)
    rig.run(170)
    assert [page.incident["severity"] for page in pager.pages[before:]].count("critical") == 1, pager.heard()


def test_the_incident_that_a_crash_loop_sent_has_its_end_and_every_exit(rig, pager, mended, operator):
    [page] = pager.pages
    url = f"/api/v1/incidents/{page.incident['id']}"
    assert operator.get(url).json()["ended_at"] is not None
    assert [entry["kind"] for entry in operator.get(f"{url}/timeline").json()["items"]].count("exit") == 5
    rig.run(700)
    assert (rig.open(), len(pager.pages), pager.last["closed_as"]) == ([], 2, "recovered")


@pytest.fixture
def two(rig, pager):
    engines = list(map(EngineProcess, rig.endpoint(url=None, replicas=["a:8000", "b:8000"])))
    rig.run(60)
    return engines


def test_the_last_replica_dying_pages_while_another_is_frozen(rig, pager, two, acknowledge):
    two[0].freeze()
    rig.run(150)
    acknowledge()
    two[1].exit()
    rig.run(120)
    assert (pager.heard()[1:], pager.last["severity"]) == ([("replica-down", "open")], "critical")


def test_the_last_replica_freezing_is_one_more_page(rig, pager, two):
    two[0].exit()
    rig.run(120)
    two[1].freeze()
    rig.run(300)
    assert pager.heard() == [("replica-down", "open"), ("stuck-queue", "open")]


def test_restarting_one_of_two_frozen_replicas_pages_no_more(rig, pager, two):
    for engine in two:
        engine.freeze()
        rig.run(150)
    two[0].exit()
    rig.run(120)
    assert pager.heard() == [("stuck-queue", "open")] * 2


def test_the_last_pod_dying_pages_while_another_is_frozen(rig, pager, pods, acknowledge):
    first, second = pods.add(), pods.add()
    rig.run(60)
    first.server.freeze()
    rig.run(150)
    acknowledge()
    stop(second.ready(False))
    rig.run(120)
    assert (pager.heard()[1:], pager.last["severity"]) == ([("replica-down", "open")], "critical")


@pytest.mark.parametrize("is_oom", [False, True])
def test_losing_four_of_five_pods_is_sent_after_the_loss_of_one(rig, pager, pods, acknowledge, is_oom):
    first, *others = [pods.add() for _ in range(5)]
    rig.run(60)
    stop(first.restart(137, "OOMKilled") if is_oom else first.ready(False))
    rig.run(120)
    acknowledge()
    for pod in others[:3]:
        stop(pod.ready(False))
    rig.run(120)
    assert (len(pager.pages), pager.last["rule"], pager.last["acknowledged_at"]) == (2, "replica-down", None)


def test_a_second_pod_that_comes_and_goes_is_sent_once(rig, pager, pods):
    first, second, _ = [pods.add() for _ in range(3)]
    rig.run(60)
    stop(first.ready(False))
    for _ in range(3):
        rig.run(120)
        stop(second.ready(False))
        rig.run(120)
        serve(second)
    assert len(pager.pages) == 2


def test_a_frozen_pod_that_is_deleted_recovers_when_its_successor_serves(rig, pager, pods):
    frozen = pods.add()
    rig.run(60)
    frozen.server.freeze()
    rig.run(150)
    pods.remove(frozen)
    successor = pods.add(is_new=True)
    rig.run(400)
    assert pager.heard() == [("stuck-queue", "open")]
    serve(successor)
    rig.run(60)
    assert pager.heard()[1:] == [("stuck-queue", "resolved")]
    assert pager.last["resolution"].startswith("chat is serving again, after 9 min")


@pytest.mark.parametrize("seconds_after_page", [0, 4, 8])
def test_a_death_just_after_the_page_about_a_quick_restart_pages_again(rig, pager, chat, seconds_after_page):
    chat.exit(OOM_LOG)
    chat.start()
    chat.serve()
    while not rig.open() or rig.open()[0].notified_at is None:
        rig.run(1, 1)
    rig.run(seconds_after_page, 1)
    chat.exit(OOM_LOG)
    rig.run(20)
    before = len(pager.pages)
    rig.run(150)
    assert len(pager.pages) == before + 1, pager.heard()
