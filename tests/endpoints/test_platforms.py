"""What the server makes of any platform's snapshots."""

from datetime import timedelta

import pytest

from endpoints.models import Change, Endpoint, Replica
from gpulse.clients.platforms.base import (
    Instance,
    InstanceMember,
    InstancePhase,
    PlatformError,
    PlatformProblem,
    PlatformSnapshot,
    Termination,
)
from gpulse.diagnosis.changes import ConfigFormat
from tests.diagnosis.samples import FREE_MEMORY
from tests.support.rig import FakeServer, gpu, process

NO_GPU = PlatformProblem(cause="unschedulable", summary="no node has a free GPU", fix="Add one.")


def pod(name="a", phase=InstancePhase.READY, **fields):
    return Instance(**{"key": name, "phase": phase, "url": f"http://{name}:8000"} | fields)


def snapshot(*instances, **fields):
    return PlatformSnapshot(instances=list(instances), form=ConfigFormat.KUBERNETES, **fields)


def ended(rig, name="a", number=1, **fields):
    return Termination(id=f"{name} {number}", instance=name, at=rig.now, how=f"{name} exited", **fields)


@pytest.fixture
def cluster(rig):
    return rig.endpoint(url=None, kubernetes={"selector": "app=chat"})


def settle(rig, cluster, *instances, seconds=120, **fields):
    cluster.answer = snapshot(*instances, **fields)
    rig.run(seconds)
    return rig.state(), [(incident.rule, incident.cause) for incident in rig.open()]


@pytest.mark.parametrize(
    ("instances", "desired", "state", "incidents"),
    [
        ([pod()], None, "serving", []),
        ([pod(), pod("b", InstancePhase.DRAINING)], None, "serving", []),
        ([pod(phase=InstancePhase.DRAINING)], 1, "starting", []),
        ([pod(phase=InstancePhase.STARTING)], None, "starting", []),
        ([], 0, "scaled-to-zero", []),
        ([], None, "unknown", []),
        ([], 2, "down", [("endpoint-down", "no-replicas")]),
        ([pod(phase=InstancePhase.BLOCKED, trouble=NO_GPU)], None, "down", [("endpoint-down", "unschedulable")]),
        (
            [pod(n, InstancePhase.BLOCKED, trouble=NO_GPU) for n in "ab"],
            None,
            "down",
            [("endpoint-down", "unschedulable")],
        ),
        (
            [pod(), pod("b", InstancePhase.BLOCKED, trouble=NO_GPU)],
            None,
            "degraded",
            [("replica-down", "unschedulable")],
        ),
        ([pod(phase=InstancePhase.CRASH_LOOPING)], None, "crash-looping", [("crash-loop", "unknown")]),
    ],
)
def test_a_platforms_replicas_give_one_state_and_at_most_one_incident(
    rig, cluster, instances, desired, state, incidents
):
    assert settle(rig, cluster, *instances, desired=desired) == (state, incidents)


def test_a_start_has_its_time_and_no_more(rig, cluster):
    assert settle(rig, cluster, pod(phase=InstancePhase.STARTING), seconds=1100) == ("starting", [])
    assert settle(rig, cluster, pod(phase=InstancePhase.STARTING), seconds=200) == (
        "down",
        [("endpoint-down", "slow-start")],
    )
    assert settle(rig, cluster, pod()) == ("serving", [])


def test_a_platform_that_cannot_be_read_is_named_and_resolves_nothing(rig, cluster):
    settle(rig, cluster, pod(), pod("b", InstancePhase.CRASH_LOOPING))
    cluster.answer = PlatformError("Kubernetes refuses the token")
    rig.run(60)
    assert rig.view().row.state_reason == "1 of 2 replicas ready, 1 unknown; Kubernetes refuses the token"
    assert {incident.rule for incident in rig.open()} == {"crash-loop", "endpoint-unknown"}


def test_a_request_to_slow_down_is_obeyed(rig, cluster):
    cluster.answer = PlatformError("slow down", retry_after_seconds=100)
    rig.run(5)
    cluster.answer = snapshot(pod())
    assert rig.seconds_until(lambda: rig.state() == "serving") >= 100


def test_time_in_which_gpulse_was_away_does_not_count_against_a_replica(rig, cluster):
    settle(rig, cluster, pod(phase=InstancePhase.STARTING), seconds=20)
    rig.now += timedelta(hours=8)
    assert settle(rig, cluster, pod(phase=InstancePhase.STARTING)) == ("starting", [])


def test_a_pod_that_we_cannot_reach_is_taken_at_its_platforms_word_but_one_that_stops_answering_is_not(rig, cluster):
    rig.servers["http://a:8000"] = server = FakeServer()
    server.close_port()
    assert settle(rig, cluster, pod()) == ("serving", [])
    assert "never reached it" in rig.view().row.state_reason
    rig.servers["http://a:8000"] = FakeServer()
    rig.run(20)
    rig.servers["http://a:8000"].close_port()
    assert settle(rig, cluster, pod()) == ("down", [("endpoint-down", "connection-refused")])


def test_one_hung_pod_shows_and_its_incident_ends_with_it(rig, cluster):
    settle(rig, cluster, pod(), pod("b"), seconds=20)
    rig.servers["http://b:8000"].freeze()
    assert settle(rig, cluster, pod(), pod("b")) == ("degraded", [("stuck-queue", "engine-hang")])
    assert settle(rig, cluster, pod(), pod("c")) == ("serving", [])
    assert list(Replica.objects.exclude(retired_at=None).values_list("key", flat=True)) == ["b"]


def test_nothing_is_sent_to_a_replica_that_is_not_ready_or_to_a_gateway_with_nothing_behind_it(rig):
    cluster = rig.endpoint(url="http://gateway", kubernetes={"selector": "app=chat"})
    settle(rig, cluster, pod(phase=InstancePhase.STARTING), pod("b", InstancePhase.DRAINING))
    assert [replica.observation.checked_at for replica in Replica.objects.all()] == [None] * 3


@pytest.mark.parametrize("settings", [{"replicas": ["a:8000", "b:8000"]}, {"kubernetes": {"selector": "app=chat"}}])
def test_a_gateway_that_is_down_in_front_of_healthy_replicas_gets_the_blame(rig, settings):
    rig.endpoint(url="http://gateway", **settings)
    for platform in rig.platforms.values():
        platform.answer = snapshot(pod(), pod("b"))
    rig.run(20)
    rig.servers["http://gateway"].close_port()
    rig.run(60)
    (incident,) = rig.open()
    assert (rig.state(), incident.cause, "Leave the replicas alone" in incident.fix) == ("down", "gateway-down", True)
    for url in ("http://a:8000", "http://b:8000"):
        rig.servers[url].close_port()
    rig.run(20)
    assert rig.open()[0].cause == "too-few-replicas"


def test_a_crash_loop_is_one_incident_with_the_logs_cause_in_the_platforms_form_and_ends_without_another(rig, cluster):
    exits = [ended(rig, number=number, log_lines=FREE_MEMORY.splitlines(), was_ready=False) for number in (1, 2, 3)]
    looping = pod(phase=InstancePhase.CRASH_LOOPING, restarts=7)
    assert settle(rig, cluster, looping, terminations=exits, seconds=20)[1] == [("crash-loop", "startup-free-memory")]
    incident = rig.open()[0]
    assert (incident.snippet, incident.figures["restarts"]) == ('args: ["--gpu-memory-utilization=0.82"]', 7)
    assert settle(rig, cluster, pod("b")) == ("serving", [])
    assert rig.ever() == [("crash-loop", "startup-free-memory")]


def test_a_loop_keeps_its_cause_through_a_back_off_longer_than_our_memory(rig, cluster):
    killed = ended(rig, is_oom_kill=True)
    looping = pod(phase=InstancePhase.CRASH_LOOPING)
    assert settle(rig, cluster, looping, terminations=[killed], seconds=900)[1] == [("oom-restart", "host-oom-kill")]
    assert "crash loop" in rig.open()[0].summary


def test_an_agent_and_a_platform_that_saw_one_exit_give_one_incident_and_a_rollout_none(rig, cluster):
    node = rig.node()
    engine = node.launch(container_id="c" * 64)
    node.gpus = [gpu(processes=[process(70, engine)])]
    linked = pod(members=[InstanceMember(name="a", node="gpu-1.example.org", container_id="c" * 64)])
    settle(rig, cluster, linked, seconds=20)
    assert [gpu_view.uuid for gpu_view in rig.view().gpus] == ["GPU-0"]

    node.end(engine)
    node.gpus = [gpu(processes=[])]
    assert settle(rig, cluster, pod("b")) == ("serving", [])
    assert settle(rig, cluster, pod("b"), terminations=[ended(rig, "b")])[1] == [("engine-restart", "unknown")]
    assert settle(rig, cluster, pod("b"), seconds=600)[1] == []


def test_the_ranks_of_one_engine_link_the_gpus_of_every_node(rig, cluster):
    members = []
    for number in (0, 1):
        node = rig.node(f"gpu-{number}")
        node.gpus = [gpu(f"GPU-{number}", [process(70, node.launch(container_id=str(number) * 64))])]
        members.append(InstanceMember(name=f"a-{number}", container_id=str(number) * 64))
    settle(rig, cluster, pod(members=members), seconds=20)
    assert sorted(gpu_view.uuid for gpu_view in rig.view().gpus) == ["GPU-0", "GPU-1"]


def test_a_rollout_whose_new_replica_cannot_run_is_named_with_what_changed(rig, cluster):
    old = pod(revision="1", created_at=rig.now, image="vllm:0.11", launch="vllm serve m --max-model-len 8192")
    settle(rig, cluster, old, seconds=20)
    changed = {"image": "vllm:0.32", "launch": "vllm serve m --max-model-len 32768"}
    new = pod("b", InstancePhase.BLOCKED, trouble=NO_GPU, revision="2", created_at=rig.now, **changed)
    assert settle(rig, cluster, old, new) == ("degraded", [("rollout-stalled", "unschedulable")])
    evidence = " ".join(rig.open()[0].evidence)
    assert "image changed from vllm:0.11 to vllm:0.32" in evidence
    assert "--max-model-len from 8192 to 32768" in evidence
    assert settle(rig, cluster, new.model_copy(update={"phase": InstancePhase.READY})) == ("serving", [])
    assert sorted(Change.objects.values_list("kind", flat=True)) == ["flags", "image"]


def test_an_agents_restart_flags_version_and_driver_are_changes_and_marks_on_the_charts(rig, as_role, monkeypatch):
    node, server = rig.node(), rig.endpoint()
    first = node.launch(0.9)
    rig.run(30)
    assert not Change.objects.exists()
    node.end(first)
    node.launch(0.8, age=0)
    node.driver = node.driver.model_copy(update={"version": "590.1"})
    server.identity = server.identity.model_copy(update={"version": "0.35.0"})
    rig.run(30)
    monkeypatch.setattr("django.utils.timezone.now", lambda: rig.now)
    marks = as_role("viewer").get("/api/v1/history/endpoints/chat").json()["marks"]
    assert sorted(mark["kind"] for mark in marks) == ["driver", "flags", "restart", "version"]
    assert as_role("viewer").get("/api/v1/changes?endpoint=chat").json()["count"] == 4


def test_pointing_an_endpoint_elsewhere_forgets_what_was_read(rig, cluster):
    settle(rig, cluster, pod())
    rig.endpoint(url=None, kubernetes={"selector": "app=other"})
    assert (Endpoint.objects.get().platform.snapshot, rig.view().replicas) == (None, [])
