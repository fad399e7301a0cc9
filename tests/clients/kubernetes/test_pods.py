import pytest

from gpulse.clients.platforms.base import InstancePhase, PlatformError
from gpulse.diagnosis.changes import ConfigFormat
from tests.support.kubernetes import STARTED

PROXY = {"name": "istio-proxy", "image": "istio/proxyv2", "ports": [{"containerPort": 15090}]}


def test_a_pod_is_a_replica_with_its_launch_and_its_place(cluster):
    pod = cluster.pod(labels={"pod-template-hash": "7d9"}, args=["org/model", "--gpu_memory_utilization=0.8"])
    pod["spec"]["containers"].insert(0, PROXY)
    [one] = cluster.read().instances
    assert (one.launch, one.version) == ("vllm serve org/model --gpu-memory-utilization 0.8", "0.32.0")
    assert (one.revision, one.image) == ("7d9", "vllm/vllm-openai:v0.32.0")
    assert (one.members[0].node, one.members[0].container_id) == ("gpu-1", "chat-0".rjust(64, "0"))


def test_no_secret_of_a_spec_or_a_log_is_kept(cluster):
    env = [{"name": "HF_TOKEN", "value": "hush-1"}, {"name": "ANYTHING", "value": "hush-2"}]
    pod = cluster.pod(args=["org/model", "--api-key", "hush-3", "--unknown=$(ANYTHING)"], env=env).restart().ready()
    pod["metadata"]["annotations"] = {"kubectl.kubernetes.io/last-applied-configuration": "hush-4"}
    cluster.logs = dict.fromkeys(
        ["chat-0", "chat-0/previous"], f"non-default args: {{'api_key': ['hush-5']}}\n{STARTED}"
    )
    snapshot = cluster.read(secret="hush-6")
    assert snapshot.terminations[0].log_lines and snapshot.instances[0].startup_lines
    assert "hush" not in snapshot.model_dump_json()


@pytest.mark.parametrize(
    ("container", "settings", "port"),
    [
        ({"args": ["m", "--port", "9000"]}, {"port": 7000}, 7000),
        ({"args": ["m", "--port=$(PORT)"], "env": [{"name": "PORT", "value": "9000"}]}, {}, 9000),
        ({"image": "ghcr.io/ggml-org/llama.cpp:server", "args": ["-m", "m.gguf", "--port", "9001"]}, {}, 9001),
        ({"readinessProbe": {"tcpSocket": {"port": "web"}}, "ports": [{"name": "web", "containerPort": 81}]}, {}, 81),
        (
            {
                "readinessProbe": {"httpGet": {"port": 15020}},
                "ports": [{"name": "metrics", "containerPort": 90}, {"containerPort": 82}],
            },
            {},
            82,
        ),
        ({"readinessProbe": None}, {}, 8000),
    ],
)
def test_the_port_comes_from_the_setting_the_flag_the_probe_or_the_spec(cluster, container, settings, port):
    cluster.pod(**container)
    assert cluster.read(**settings).instances[0].url == f"http://127.0.0.1:{port}"


def test_an_address_that_is_not_one_is_not_probed(cluster):
    cluster.pod("a")["status"]["podIP"] = "::1"
    cluster.pod("b")["status"]["podIP"] = "localhost/path?"
    assert [instance.url for instance in cluster.read().instances] == ["http://[::1]:8000", None]


def test_a_container_that_no_pod_has_is_an_error(cluster):
    cluster.pod()
    with pytest.raises(PlatformError, match="container named mian"):
        cluster.read(container="mian")


@pytest.mark.parametrize("mark", ["label", "owner", "image"])
def test_a_model_endpoint_is_known_by_any_mark_and_its_engine_is_main(cluster, mark):
    image = f"registry.example/{'pais' if mark == 'image' else 'vendor'}/vllm-engine:2.1"
    pod = cluster.pod(labels={"pais.vmware.com/name": "chat"} if mark == "label" else {}, image=image)
    pod.container.update(name="main", args=["--model=/models/m", "--gpu-memory-utilization=0.9"])
    pod.state["name"] = "main"
    pod["spec"]["containers"].insert(0, {"name": "helper", "image": "vllm/vllm-openai:v0.9.0"})
    if mark == "owner":
        pod.owned_by("ModelEndpoint", "pais.vmware.com/v1alpha1")
    snapshot = cluster.read()
    assert snapshot.form == ConfigFormat.MODEL_ENDPOINT
    assert snapshot.instances[0].launch == "vllm serve /models/m --gpu-memory-utilization 0.9"


@pytest.mark.parametrize(
    ("change", "phase", "cause"),
    [
        (lambda pod: pod.unschedulable(), InstancePhase.BLOCKED, "unschedulable"),
        (lambda pod: pod.wait("ImagePullBackOff"), InstancePhase.BLOCKED, "image-pull-failed"),
        (lambda pod: pod.wait("CreateContainerConfigError"), InstancePhase.BLOCKED, "container-config-error"),
        (lambda pod: pod.wait("ContainerCreating"), InstancePhase.STARTING, None),
        (lambda pod: pod.start(), InstancePhase.STARTING, None),
        (lambda pod: pod.ready(False), InstancePhase.FAILED, "unhealthy"),
        (lambda pod: pod["status"]["conditions"][0].update(status="False"), InstancePhase.FAILED, "node-not-ready"),
        (lambda pod: pod.delete().exit(137), InstancePhase.DRAINING, None),
    ],
)
def test_a_status_gives_a_phase_and_its_cause(cluster, change, phase, cause):
    change(cluster.pod())
    snapshot = cluster.read()
    [one] = snapshot.instances
    assert (one.phase, one.trouble and one.trouble.cause, snapshot.terminations) == (phase, cause, [])


def test_a_failing_sidecar_is_named_and_is_no_exit_of_the_engine(cluster):
    pod = cluster.pod()
    pod["spec"]["containers"].append(PROXY)
    failing = {"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": {"terminated": {"exitCode": 1}}}
    pod["status"]["containerStatuses"].append({"name": "istio-proxy", "restartCount": 4, **failing})
    pod["status"]["conditions"][0]["status"] = "False"
    snapshot = cluster.read()
    assert (snapshot.instances[0].trouble.cause, snapshot.terminations) == ("sidecar-not-ready", [])


def test_a_completed_pod_is_nothing(cluster):
    cluster.pod().exit(0, "Completed")["status"]["phase"] = "Succeeded"
    snapshot = cluster.read()
    assert snapshot.instances == snapshot.terminations == []


def test_start_up_lines_are_fetched_once_for_each_container(cluster):
    pod = cluster.pod(image="vllm/vllm-openai:latest")
    cluster.logs["chat-0"] = STARTED
    cluster.read()
    [one] = cluster.read(after=120).instances
    assert (one.startup_lines, one.version) == (["INFO Available KV cache memory: 7.64 GiB"], "0.32.0")
    assert len(cluster.asked("log")) == 1

    pod.restart()
    assert cluster.read(after=10).instances[0].startup_lines == []
    pod.ready()
    cluster.logs["chat-0"] = STARTED.replace("7.64", "6.00")
    assert "6.00" in cluster.read(after=10).instances[0].startup_lines[0]
