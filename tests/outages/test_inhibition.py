"""An incident inhibits only what its own notification told people, and one outage is one page."""

import pytest

from gpulse.clients.health_check import Health
from tests.support.busy_server import BusyServer
from tests.support.engine_process import BAD_FLAG_LOG, CLEAN_LOG, OOM_LOG, EngineProcess, deploy


def acknowledge(operator, pager):
    assert operator.post(f"/api/v1/incidents/{pager.last['id']}/acknowledgement").status_code == 200


def silence(operator, duration):
    wanted = {"endpoint": "chat", "duration": duration}
    return operator.post("/api/v1/silences", wanted, content_type="application/json").json()["id"]


@pytest.mark.parametrize("last_words", [OOM_LOG, [], CLEAN_LOG])
def test_an_engine_that_dies_for_good_after_an_acknowledged_oom_restart_pages(rig, pager, chat, operator, last_words):
    chat.restart(rig, OOM_LOG)
    acknowledge(operator, pager)
    rig.run(100)
    chat.exit(last_words)
    rig.run(120)
    assert pager.heard() == [("oom-restart", "open"), ("endpoint-down", "open")]


def test_a_second_crash_that_takes_minutes_to_load_is_sent_again_despite_the_acknowledgement(
    rig, pager, chat, operator
):
    chat.restart(rig, OOM_LOG)
    acknowledge(operator, pager)
    rig.run(100)
    chat.restart(rig, OOM_LOG, loading=120)
    assert [page.incident["notification_kind"] for page in pager.pages] == ["firing", "changed"]
    assert (pager.last["acknowledged_at"], pager.last["ended_at"]) == (None, None)


def test_an_endpoint_that_flaps_and_then_dies_for_good_is_sent_again(rig, pager, operator):
    engine = deploy(rig)
    for _ in range(3):
        rig.run(40)
        engine.restart(rig, loading=60)
    acknowledge(operator, pager)
    rig.run(60)
    before = len(pager.pages)
    engine.exit()
    rig.run(120)
    assert pager.heard()[before:] == [("endpoint-down", "open")]


def test_the_exit_of_one_replica_does_not_inhibit_the_loss_of_the_whole_endpoint(rig, pager):
    node = rig.node()
    servers = rig.endpoint(url=None, replicas=["gpu-1:8000", "elsewhere:8000"])
    first, second = EngineProcess(servers[0], node), EngineProcess(servers[1])
    rig.run(60)
    first.exit(OOM_LOG)
    rig.run(60)
    assert pager.heard() == [("oom-restart", "open")]
    second.exit()
    rig.run(60)
    assert pager.heard()[1:] == [("endpoint-down", "open")]


def test_a_node_that_has_come_back_does_not_inhibit_the_next_outage_on_it(rig, pager, chat):
    chat.node.is_reporting = False
    chat.server.close_port()
    rig.run(120)
    chat.node.is_reporting, chat.server.health = True, Health.OK
    rig.run(60)
    chat.server.close_port()
    rig.run(120)
    assert pager.heard() == [("node-silent", "open"), ("node-silent", "resolved"), ("endpoint-down", "open")]


def test_an_endpoint_that_was_already_down_is_not_put_under_a_later_silent_node(rig, as_role):
    engine = deploy(rig, node=rig.node())
    rig.run(60)
    engine.server.close_port()
    rig.run(120)
    engine.node.is_reporting = False
    rig.run(120)
    found = {incident["rule"]: incident for incident in as_role("viewer").get("/api/v1/incidents").json()["items"]}
    assert (found["endpoint-down"]["parent_id"], found["node-silent"]["took_down"]) == (None, [])


def test_saturation_is_inhibited_by_the_slowdown_that_was_sent_first(rig, pager):
    rig.endpoint(objectives={"ttft": "500ms"})
    server = BusyServer(rig, "http://gpu-1:8000")
    server.ttft_seconds, server.waiting = 4, 30
    rig.run(700)
    assert (len(pager.pages), len(rig.open("saturation"))) == (1, 1)


@pytest.mark.parametrize("has_agent", [True, False])
@pytest.mark.parametrize("log", [[], OOM_LOG])
@pytest.mark.parametrize("settling", [0, 60])
def test_a_restart_inside_a_silence_pages_nobody_when_the_silence_ends(rig, pager, operator, has_agent, log, settling):
    engine = deploy(rig, node=rig.node() if has_agent else None)
    rig.run(60)
    id = silence(operator, "30m")
    engine.restart(rig, log, loading=60)
    rig.run(settling)
    assert operator.delete(f"/api/v1/silences/{id}").status_code < 300
    rig.run(30)
    rig.run(180, step=30)
    assert pager.heard() == []


def test_a_crash_inside_a_silence_is_sent_when_the_silence_ends_if_the_endpoint_is_still_down(
    rig, pager, chat, operator
):
    silence(operator, "2m")
    chat.exit(OOM_LOG)
    rig.run(110)
    assert pager.heard() == []
    rig.run(60)
    assert pager.heard() == [("oom-restart", "open")]


@pytest.mark.parametrize("has_agent", [True, False])
def test_the_restart_that_a_stuck_queue_page_asks_for_is_no_second_page(rig, pager, has_agent):
    engine = deploy(rig, node=rig.node() if has_agent else None)
    rig.run(60)
    engine.freeze()
    rig.run(120)
    engine.restart(rig, loading=90)
    rig.run(180)
    assert pager.heard() == [("stuck-queue", "open"), ("stuck-queue", "resolved")]


def test_an_engine_that_is_stopped_for_a_hang_and_never_started_again_is_sent(rig, pager, chat):
    chat.freeze()
    rig.run(120)
    chat.exit()
    rig.run(400, step=20)
    assert pager.heard() == [("stuck-queue", "open"), ("endpoint-down", "open")]


def test_a_crash_soon_after_the_restart_that_was_asked_for_is_sent(rig, pager, chat):
    chat.freeze()
    rig.run(120)
    chat.restart(rig)
    rig.run(120)
    chat.restart(rig, OOM_LOG)
    assert pager.heard()[2:] == [("oom-restart", "open")]


@pytest.mark.parametrize("pause", [0, 60])
def test_one_outage_from_a_bad_flag_is_one_incident_that_says_what_to_change(rig, pager, chat, pause):
    chat.exit(CLEAN_LOG)
    rig.run(pause)
    for _ in range(4):
        chat.start(flags={"max-model-len": "999999"})
        rig.run(140)
        chat.exit(BAD_FLAG_LOG)
        rig.run(40)
    assert len({page.incident["id"] for page in pager.pages}) == 1
    assert len(pager.pages) <= 2
    assert "max-model-len" in pager.last["fix"]


def test_the_restart_that_was_asked_for_is_not_counted_on_the_overview_once_it_is_over(rig, chat, operator):
    chat.freeze()
    rig.run(120)
    chat.restart(rig)
    rig.run(60)
    overview = operator.get("/").text
    assert "Nothing needs attention" in overview
    assert "If nobody restarted it on purpose" not in overview
