"""What pages and what retires, on an API server that does nothing but list pods."""

from datetime import timedelta

import pytest

from endpoints.models import DiscoveryRule, Endpoint
from gpulse.alerts.evaluation.evaluate import Evaluator
from gpulse.clients.metrics import SchedulerMetrics
from gpulse.clients.platforms.kubernetes.discovery import listing
from gpulse.core.models import Role
from tests.support.rig import FakeServer

NOT_FOUND = (404, "404 page not found")
DYNAMO = "nvidia.com/dynamo-"
SPLIT_LABELS = {
    "llm-d": lambda role: {"llm-d.ai/model": "chat", "llm-d.ai/inference-serving": "true", "llm-d.ai/role": role},
    "kserve": lambda role: {
        "app.kubernetes.io/name": "chat",
        "app.kubernetes.io/part-of": "llminferenceservice",
        "kserve.io/component": "workload",
        "llm-d.ai/role": role,
    },
    "dynamo": lambda role: {
        f"{DYNAMO}graph-deployment-name": "chat",
        f"{DYNAMO}component-type": "worker",
        f"{DYNAMO}sub-component-type": role,
    },
}


@pytest.fixture
def cluster(cluster):
    """It has no `apps` group, and ignores selectors."""
    cluster.answers |= {"pods": lambda _: {"items": cluster.pods}, "deployments": NOT_FOUND, "statefulsets": NOT_FOUND}
    return cluster


def states():
    return dict(Endpoint.objects.values_list("name", "state"))


def restart_gpulse(rig):
    rig.evaluator = Evaluator()
    listing._summaries.clear()


def paging(rig):
    return [incident.endpoint for incident in rig.open() if incident.severity == "critical"]


def test_idle_pods_that_terminate_gracefully_were_deleted(rig, cluster):
    first, last = cluster.deploy("chat"), cluster.deploy("embed")
    rig.run(10)
    first.delete()
    rig.run(10)
    cluster.undeploy(first)
    rig.run(20, 10)
    restart_gpulse(rig)
    rig.run(40)
    assert states() == {"embed": "serving"}
    last.delete()
    rig.run(10)
    cluster.undeploy(last)
    rig.run(60)
    assert (states(), rig.ever(), DiscoveryRule.objects.get().last_error) == ({}, [], "")


def serve_requests(rig, pod):
    server = rig.servers[pod.url] = FakeServer()

    def count():
        server.steps += 20
        load = SchedulerMetrics(completed=server.steps, prompt_tokens=server.steps, generation_tokens=server.steps * 99)
        server.metrics_fields = {"loads": {"0": load}}

    rig.after_step.append(count)


def severities(rig):
    return {incident.endpoint: incident.severity for incident in rig.open()}


def test_pods_that_go_for_no_visible_reason_are_an_incident_as_urgent_as_their_traffic(rig, cluster, as_role):
    pods = {name: cluster.deploy(name) for name in ("busy", "drained", "idle")}
    serve_requests(rig, pods["busy"]), serve_requests(rig, pods["drained"])
    rig.run(30, 10)
    pods["drained"].delete()
    rig.run(10, 10)
    for pod in pods.values():
        cluster.lose(pod)
    rig.run(75, 25)
    assert severities(rig) == {"busy": "critical", "drained": "warning", "idle": "warning"}
    assert "was deleted or scaled to zero, or it cannot replace them" in rig.open()[0].summary
    assert "right to list deployments" in " ".join(rig.open()[0].evidence)
    rig.run(3600, 3600)
    assert (states(), severities(rig)) == ({"busy": "unknown"}, {"busy": "critical"})
    assert as_role(Role.OPERATOR).post("/api/v1/accept-loss/busy").status_code == 204
    rig.run(10, 10)
    assert (states(), rig.open()) == ({}, [])


@pytest.mark.parametrize("is_seen_terminating", [True, False])
def test_a_deleted_prefill_workload_only_warns_and_is_forgotten(rig, cluster, is_seen_terminating):
    prefill, decode = (cluster.deploy(f"chat-{role}", **SPLIT_LABELS["llm-d"](role)) for role in ("prefill", "decode"))
    if not is_seen_terminating:
        serve_requests(rig, decode)
    rig.run(20, 10)
    if is_seen_terminating:
        prefill.delete()
        rig.run(10, 10)
    cluster.lose(prefill)
    rig.run(90, 10)
    assert (rig.ever(), severities(rig)) == ([("endpoint-unknown", "pods-vanished")], {"chat": "warning"})
    rig.now += timedelta(hours=1)
    rig.run(20, 10)
    assert (states(), rig.open()) == ({"chat": "serving"}, [])


def test_a_lost_model_stays_an_outage_until_it_is_accepted(rig, cluster, as_role):
    stack = {"llm-d.ai/model": "chat", "llm-d.ai/inference-serving": "true"}
    _, qwen = cluster.deploy("llama", **stack), cluster.deploy("qwen", **stack)
    rig.servers[qwen.url] = FakeServer("org/qwen")  # its launch names another model, so only its engine shows this
    qwen.container["args"] = ["/models"]
    rig.run(20, 10)
    cluster.lose(qwen)
    rig.run(40, 20)
    rig.run(7200, 7200)
    cluster.deploy("unrelated", **stack)["metadata"]["creationTimestamp"] = rig.now.isoformat()
    rig.run(20, 10)
    assert [incident.summary for incident in rig.open("endpoint-down")] == [
        "chat is down: no pod serves org/qwen any more"
    ]
    operator = as_role(Role.OPERATOR)
    assert "Accept the loss</button>" in operator.get("/endpoints/chat").text
    operator.post("/accept-loss/chat")
    Endpoint.objects.update(platform_due_at=rig.now)
    rig.run(20, 10)
    assert (states(), rig.open()) == ({"chat": "serving"}, [])
    assert operator.post("/api/v1/accept-loss/chat").status_code == 400


@pytest.mark.parametrize("owners", [NOT_FOUND, {"items": []}], ids=["no apps group", "no deployments"])
def test_pods_that_crash_or_are_evicted_or_lose_their_node_page(rig, cluster, owners):
    cluster.answers |= {"deployments": owners, "statefulsets": owners}
    pods = {name: cluster.deploy(name) for name in ("bare", "crashing", "evicted", "shut-down", "stranded")}
    for name in ("bare", "shut-down"):
        pods[name]["metadata"].update(name=name, ownerReferences=[])
    rig.run(10)
    pods["bare"].exit()["status"]["phase"] = "Failed"
    pods["crashing"].restart().exit().wait()
    pods["evicted"].evict()
    pods["shut-down"].exit(0, "Completed")["status"].update(phase="Succeeded", reason="Terminated")
    pods["stranded"]["status"]["conditions"][0]["status"] = "False"
    for pod in pods.values():
        rig.servers[pod.url].close_port()
    rig.run(60, 15)
    restart_gpulse(rig)
    rig.run(120, 15)
    assert sorted(set(paging(rig))) == list(pods) == list(states())
    assert set(states().values()) == {"down", "crash-looping"}


def test_a_rollout_that_recreates_the_pods_keeps_the_endpoint(rig, cluster):
    old = cluster.deploy("chat")
    rig.run(10)
    pk = Endpoint.objects.get().pk
    old.delete()
    rig.run(30, 10)
    cluster.lose(old)
    rig.run(10)
    new = cluster.deploy("chat").start()
    rig.run(40)
    assert states() == {"chat": "starting"}
    new.ready()
    rig.run(20)
    assert (Endpoint.objects.get().pk, rig.state(), rig.ever()) == (pk, "serving", [])


@pytest.mark.parametrize(
    ("stack", "lost"), [("llm-d", "prefill"), ("kserve", "decode"), ("dynamo", "prefill"), ("dynamo", "decode")]
)
def test_a_lost_role_still_pages_after_the_next_list(rig, cluster, stack, lost):
    pods = {role: cluster.deploy(f"chat-{role}", **SPLIT_LABELS[stack](role)) for role in ("prefill", "decode")}
    pods["decode"]["spec"]["containers"].append({"name": "routing-proxy", "image": "llm-d-routing-sidecar"})
    rig.run(20)
    assert states() == {"chat": "serving"}
    cluster.lose(pods[lost])
    rig.run(120, 15)
    assert (states(), paging(rig)) == ({"chat": "down"}, ["chat"])


def test_pods_with_few_fields_are_found(rig, cluster):
    def pod(name, **metadata):
        container = {"name": "server", "image": "vllm/vllm-openai", "ports": [{"containerPort": 8000}]}
        status = {"phase": "Running", "podIP": "127.0.1.1", "conditions": [{"type": "Ready", "status": "True"}]}
        metadata |= {"name": name, "namespace": "inference"}
        cluster.pods.append({"metadata": metadata, "spec": {"containers": [container]}, "status": status})

    pod("bare")
    pod("chat-7d9f8-a", ownerReferences=[{"kind": "ReplicaSet", "name": "chat-7d9f8"}])
    pod("chat-5c4b6-a", ownerReferences=[{"kind": "ReplicaSet", "name": "chat-5c4b6"}])
    rig.run(20)
    assert states() == {"bare": "serving", "chat": "serving"}


def test_a_list_that_fails_on_its_second_page_changes_nothing(rig, cluster):
    first, _ = cluster.deploy("chat"), cluster.deploy("embed")
    rig.run(10)
    cluster.answers["pods"] = lambda query: (
        (500, "no") if "continue" in query else {"items": [first], "metadata": {"continue": "2"}}
    )
    rig.run(120, 15)
    assert list(states()) == ["chat", "embed"] and "500" in DiscoveryRule.objects.get().last_error
