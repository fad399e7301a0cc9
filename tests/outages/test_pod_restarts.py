"""Pods that exit on Kubernetes: when their impact ends, what counts as down, and what is sent."""

import pytest

from endpoints.state.uptime import record_uptime
from tests.support.kubernetes import NO_FREE_MEMORY, workload
from tests.support.pods import serve, stop

OOM = (137, "OOMKilled")


@pytest.fixture
def pair(rig, pods):
    pair = pods.add(), pods.add()
    rig.run(60)
    return pair


@pytest.fixture
def only(rig, pods):
    rig.after_step.append(record_uptime)
    pod = pods.add()
    rig.run(60)
    return pod


def back_off(rig, pod, how=OOM, seconds=60):
    """Crash, wait in CrashLoopBackOff, load and serve."""
    stop(pod.exit(*how).wait())
    rig.run(10)
    pod.start()
    rig.run(seconds - 10)
    serve(pod)


def down_seconds(operator):
    [uptime] = operator.get("/api/v1/uptime").json()["items"]
    return uptime["down_seconds"]


def test_an_oom_killed_pod_is_not_called_recovered_until_it_serves(rig, pager, pair):
    stop(pair[0].restart(*OOM))
    rig.run(700, 10)
    assert pager.heard() == [("oom-restart", "open")] and rig.open()[0].is_ongoing
    serve(pair[0])
    rig.run(60)
    assert (pager.last["closed_as"], pager.last["impact_seconds"]) == ("recovered", pytest.approx(700, abs=20))
    assert pager.last["resolution"].endswith("with too few replicas.")


def test_the_impact_of_an_eviction_lasts_until_the_replacement_serves(rig, pager, pods, pair):
    stop(pair[0].evict())
    rig.run(60)  # the Deployment has not managed to make a pod yet
    successor = pods.add(is_new=True)
    pods.cluster.lists["deployments"] = [workload(2)]
    rig.run(60)
    serve(successor)
    rig.run(540, 10)
    assert pager.heard() == [("engine-restart", "open"), ("engine-restart", "resolved")]
    assert pager.last["impact_seconds"] == pytest.approx(120, abs=20)
    assert (pager.last["took_down"], "out of service" in pager.last["resolution"]) == ([], False)


def test_the_impact_ends_when_the_workload_no_longer_wants_the_pod(rig, pods, pair):
    stop(pair[0].restart(*OOM))
    rig.run(100)
    pods.remove(pair[0])
    pods.cluster.lists["deployments"] = [workload(1)]
    rig.run(30)
    assert rig.open()[0].impact_seconds == pytest.approx(100, abs=20)


def test_a_pod_that_came_back_long_ago_does_not_prolong_anothers_exit(rig, pods, pair):
    pods.add()
    back_off(rig, pair[0])
    rig.run(700, 10)
    stop(pair[0].ready(False))
    stop(pair[1].restart(*OOM))
    rig.run(60)
    serve(pair[1])
    rig.run(30)
    assert rig.open("oom-restart")[0].impact_seconds == pytest.approx(60, abs=20)


def test_losing_the_last_pod_pages_each_time_while_another_has_not_come_back(rig, pager, acknowledge, pair):
    stop(pair[0].restart(*OOM))
    rig.run(120)
    for pages in (2, 3):
        acknowledge()
        stop(pair[1].restart(*OOM))
        rig.run(240, 10)
        assert (len(pager.pages), pager.last["took_down"]) == (pages, ["chat"]), pager.heard()
        serve(pair[1])
        rig.run(120, 10)


def test_an_outage_with_another_cause_is_sent_itself_while_a_pod_has_not_come_back(rig, pager, pair):
    stop(pair[0].restart(*OOM))
    rig.run(1300, 20)
    stop(pair[1].ready(False))
    rig.run(200, 10)
    assert pager.heard() == [("oom-restart", "open"), ("endpoint-down", "open")]


def test_a_loop_of_one_pod_is_sent_again_when_it_takes_the_whole_endpoint_down(rig, pager, acknowledge, pair):
    back_off(rig, pair[0], (1, "Error"))
    acknowledge()
    rig.run(20)
    for pod in pair:
        stop(pod.exit().wait())
    rig.run(200, 10)
    assert [page.incident["took_down"] for page in pager.pages] == [[], ["chat"]]


def test_a_pod_that_serves_after_a_back_off_is_not_counted_as_down(rig, pager, operator, only):
    stop(only.restart(*OOM))
    rig.run(60)
    serve(only)
    rig.run(120)
    back_off(rig, only)
    rig.run(400)
    assert down_seconds(operator) == pytest.approx(120, abs=30)
    assert pager.heard() == [("oom-restart", "open")]
    assert rig.open()[0].impact_seconds == pytest.approx(120, abs=30)


@pytest.mark.parametrize("how", [OOM, (1, "Error")])
@pytest.mark.parametrize("others", [0, 1])
def test_a_loop_that_is_ready_briefly_between_crashes_is_not_sent_each_time(rig, pager, pods, only, how, others):
    for _ in range(others):
        pods.add()
    for _ in range(2):
        back_off(rig, only, how, seconds=150)
        rig.run(20)
    before = pager.heard()
    for _ in range(3):
        back_off(rig, only, how, seconds=150)
        rig.run(20)
        assert rig.state() == "serving"
    assert pager.heard() == before and len(before) <= 2 and len(rig.ever()) == 1


@pytest.mark.parametrize("how", [OOM, (1, "Error")])
def test_a_loop_that_served_briefly_and_then_dies_for_good_pages_once_within_three_minutes(
    rig, pager, acknowledge, only, how
):
    for _ in range(2):
        back_off(rig, only, how)
        rig.run(20)
    acknowledge()
    before = len(pager.pages)
    stop(only.exit(*how).wait())
    rig.run(180)
    assert (len(pager.pages), pager.last["acknowledged_at"]) == (before + 1, None)
    rig.run(700, 20)
    assert len(pager.pages) == before + 1


def test_a_loop_with_long_back_offs_is_sent_for_the_first_of_them_and_when_it_stays_down(rig, pager, only):
    back_off(rig, only, (1, "Error"))
    for _ in range(3):
        rig.run(20)
        back_off(rig, only, (1, "Error"), seconds=320)
    assert pager.heard() == [("crash-loop", "open")] * 2
    rig.run(20)
    stop(only.exit().wait())
    rig.run(640, 20)
    assert pager.heard() == [("crash-loop", "open")] * 3


def test_a_loop_that_served_for_minutes_and_then_dies_for_good_pages_once(rig, pager, acknowledge, only):
    back_off(rig, only, (1, "Error"))
    acknowledge()
    rig.run(200)
    [incident] = rig.open()
    assert (rig.state(), incident.impact_seconds) == ("serving", pytest.approx(60, abs=20))
    stop(only.exit().wait())
    rig.run(300, 10)
    assert pager.heard() == [("crash-loop", "open")] * 2


def test_a_recovering_pod_that_turns_unready_keeps_the_time_that_it_served(rig, only):
    back_off(rig, only)
    rig.run(200)
    stop(only.ready(False))
    rig.run(40)
    serve(only)
    rig.run(30)
    assert rig.open("oom-restart")[0].impact_seconds == pytest.approx(100, abs=30)


def test_a_recovering_pod_does_not_hide_anothers_exit(rig, pager, acknowledge, pair):
    back_off(rig, pair[0])
    acknowledge()
    rig.run(120)
    stop(pair[1].restart(*OOM))
    rig.run(150)
    assert len(pager.pages) == 2


def test_a_looping_pod_with_no_readiness_probe_serves_only_once_it_responds(rig, pods, only):
    del only.container["readinessProbe"]
    pods.cluster.logs["chat-0/previous"] = NO_FREE_MEMORY
    stop(only.exit().wait())
    rig.run(20)
    only.start().ready()
    rig.run(100)
    assert (rig.state(), [incident.rule for incident in rig.open()]) == ("crash-looping", ["crash-loop"])
    serve(only)
    rig.run(30)
    assert (rig.state(), rig.open()[0].is_ongoing) == ("serving", False)
