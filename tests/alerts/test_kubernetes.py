"""From a scripted Kubernetes API, through the real adapter, to states and incidents."""

import pytest

from gpulse.simulator.kubernetes import READY_AT, REPLACED_AT, ModelEndpointScenario
from tests.support.kubernetes import CUDA_OOM, LOADING, NO_FREE_MEMORY, PROBE, FakeCluster, workload
from tests.support.rig import gpu, process


@pytest.fixture
def cluster(rig, cleanup):
    cluster = cleanup(FakeCluster(rig))
    rig.configure(pending="10s", stable_after="60s")
    rig.endpoint(url=None, kubernetes=cluster.settings, stuck_after="20s")
    return cluster


def test_a_pod_is_linked_to_the_gpu_that_its_container_holds(rig, cluster):
    pod, node = cluster.pod(), rig.node()
    pod.state["containerID"] = f"containerd://{'a' * 64}"
    other, ours = (node.launch(routes=[], container_id=letter * 64) for letter in "ba")
    node.gpus = [gpu("GPU-0", [process(70, other)]), gpu("GPU-1", [process(70, ours)])]
    rig.run(20, 10)
    assert (rig.state(), [gpu_view.uuid for gpu_view in rig.view().gpus], rig.ever()) == ("serving", ["GPU-1"], [])


def test_a_crash_loop_is_one_incident_from_its_first_back_off_to_its_recovery(rig, cluster):
    rig.node().gpus = [gpu(processes=[process(3.3, name="python embed.py")])]
    pod = cluster.pod(age=20).start(20).exit().wait()
    cluster.logs["chat-0/previous"] = NO_FREE_MEMORY
    rig.run(20, 10)
    [incident] = rig.open("crash-loop")
    assert (incident.cause, incident.figures["max_utilization"]) == ("startup-free-memory", 0.827)
    assert incident.snippet.startswith('args: ["--gpu-memory-utilization=0.')
    assert any("embed.py" in line for line in incident.evidence)

    pod.start()
    rig.run(40, 10)
    assert rig.state() == "crash-looping"
    pod.ready()
    rig.run(120, 10)
    assert (rig.state(), rig.open(), rig.ever()) == ("serving", [], [("crash-loop", "startup-free-memory")])


@pytest.mark.parametrize(
    ("end", "log", "expected"),
    [
        (lambda pod: pod.restart(137, "OOMKilled"), "", ("oom-restart", "host-oom-kill")),
        (lambda pod: pod.restart(), CUDA_OOM, ("oom-restart", "oom-runtime")),
        (lambda pod: pod.restart(137), "", ("engine-restart", "unknown")),
        (lambda pod: pod.evict(), "", ("engine-restart", "evicted")),
    ],
)
def test_one_exit_opens_the_incident_of_its_cause(rig, cluster, end, log, expected):
    pod, _ = cluster.pod(), cluster.pod("chat-1")
    cluster.logs["chat-0/previous"] = log
    rig.run(10, 10)
    end(pod)
    rig.run(20, 10)
    assert rig.ever() == [expected]


def test_a_probe_that_kills_a_loading_model_is_no_oom(rig, cluster):
    cluster.pod(livenessProbe=PROBE).start(60).exit(137).wait()
    cluster.logs["chat-0/previous"] = LOADING
    rig.run(20, 10)
    assert rig.ever() == [("crash-loop", "probe-killed-startup")]
    assert "startupProbe" in rig.open()[0].snippet


def test_a_model_endpoint_that_runs_out_of_memory_warming_up_gets_a_lower_setting(rig, cluster):
    pod = cluster.pod(args=["org/model", "--gpu_memory_utilization=0.9"]).start(90).exit().wait()
    pod.owned_by("ModelEndpoint", "pais.vmware.com/v1alpha1")
    cluster.logs["chat-0/previous"] = (
        f"{LOADING}RuntimeError: CUDA out of memory occurred when warming up sampler with 256 dummy requests."
    )
    rig.run(10, 10)
    [incident] = rig.open()
    assert (incident.rule, incident.cause) == ("crash-loop", "oom-warmup")
    assert "cliArgs" in incident.snippet and "--gpu-memory-utilization=0.8" in incident.snippet


def test_a_pod_that_no_node_takes_is_starting_and_then_down(rig, cluster):
    cluster.pod(age=0).unschedulable()
    rig.run(10, 10)
    assert rig.state() == "starting"
    rig.run(40, 10)
    assert (rig.state(), rig.ever()) == ("down", [("endpoint-down", "unschedulable")])


def test_a_rolling_update_pages_nobody(rig, cluster):
    old = cluster.pod("old", {"pod-template-hash": "1"})
    new = cluster.pod("new", {"pod-template-hash": "2"}, age=0).start()
    for step in (lambda: None, new.ready, old.delete, lambda: old.exit(137), lambda: cluster.pods.remove(old)):
        step()
        rig.run(20, 10)
        assert rig.state() == "serving"
    assert rig.ever() == []


def test_a_stalled_rollout_is_named_with_its_cause_until_it_is_rolled_back(rig, cluster):
    cluster.pod("old", {"pod-template-hash": "1"})
    new = cluster.pod("new", {"pod-template-hash": "2"}, age=0).wait("ImagePullBackOff")
    rig.run(60, 10)
    assert (rig.state(), rig.ever()) == ("degraded", [("rollout-stalled", "image-pull-failed")])
    cluster.pods.remove(new)
    rig.run(90, 10)
    assert (rig.state(), rig.open()) == ("serving", [])


def test_no_pods_are_unknown_or_scaled_to_zero_and_a_refusal_is_unknown(rig, cluster):
    rig.run(10, 10)
    assert rig.state() == "unknown"
    cluster.lists["deployments"] = [workload(0)]
    rig.run(10, 10)
    assert rig.state() == "scaled-to-zero"
    cluster.pod()
    cluster.answers["pods"] = (401, {})
    rig.run(10, 10)
    assert (rig.state(), rig.ever()) == ("unknown", [])


def test_the_demo_scene_loops_and_then_serves_with_the_advised_setting(rig):
    scene, began = ModelEndpointScenario(), rig.now.timestamp()
    rig.endpoint(url=None, **scene.endpoints[0])
    for second in (0, 40, 50):
        scene.advance(second, began + second)
        rig.run(10, 10)
        assert rig.state("assistant") == "crash-looping"
    safe = rig.open("crash-loop")[0].figures["safe_utilization"]
    for second, state in ((REPLACED_AT, "starting"), (READY_AT, "serving")):
        scene.advance(second, rig.now.timestamp())
        rig.run(10, 10)
        assert rig.state("assistant") == state
    assert rig.view("assistant").replicas[0].declared_launch.utilization == safe
