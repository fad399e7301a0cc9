"""The pods' labels are written from each stack's source."""

import asyncio
import json
from datetime import timedelta
from urllib.parse import parse_qsl, urlsplit

import pytest

from gpulse.clients.platforms.base import PlatformError
from gpulse.clients.platforms.kubernetes.discovery import list_workloads, listing
from gpulse.clients.platforms.settings import KubernetesDiscoverySettings
from tests.support.kubernetes import FakeCluster, read, workload

APP, LWS = "app.kubernetes.io", "leaderworkerset.sigs.k8s.io"
GPU = {"limits": {"nvidia.com/gpu": "1"}}
UNKNOWN_IMAGE = {"name": "main", "image": "example/server:1", "args": []}
FORBIDDEN = (403, {"kind": "Status", "message": "pods is forbidden"})


class Cluster(FakeCluster):
    """Also has namespaces, pages and field selectors. `failures` is keyed by a part of the request's path."""

    def __init__(self):
        super().__init__()
        self.failures = {}

    def get(self, path, default=None):
        if failure := next((answer for part, answer in self.failures.items() if part in path), None):
            return failure
        url, answer = urlsplit(path), super().get(path)
        if not url.path.endswith("/pods"):
            return answer
        query = dict(parse_qsl(url.query))
        name = query.get("fieldSelector", "").partition("metadata.name=")[2]
        pods = [pod for pod in answer["items"] if name in ("", pod.name)]
        pods = [pod for pod in pods if "/namespaces/" not in path or f"/{pod['metadata']['namespace']}/" in path]
        end = (start := int(query.get("continue", 0))) + int(query["limit"])
        return {"items": pods[start:end], "metadata": {"continue": str(end) if end < len(pods) else ""}}

    def add(self, owner, labels=None, kind="Deployment", revision="5d9c", annotations=None, **container):
        pod = self.pod(f"{owner}-{len(self.pods)}")
        pod.container |= container
        metadata = pod["metadata"]
        metadata |= {"namespace": "inference", "labels": dict(labels or {}), "annotations": annotations or {}}
        if kind == "Deployment":
            metadata["labels"]["pod-template-hash"] = revision
            kind, owner = "ReplicaSet", f"{owner}-{revision}"
        metadata["ownerReferences"] = [{"kind": kind, "name": owner, "uid": f"{self.port}-{owner}"}] if kind else []
        return pod

    def discover(self, **settings):
        return asyncio.run(list_workloads(KubernetesDiscoverySettings(api_url=self.url, **settings), ""))

    def poll(self, found):
        settings = found.settings(KubernetesDiscoverySettings(api_url=self.url)).model_dump(exclude_none=True)
        self.snapshot = read(settings, now=self.now, earlier=self.snapshot)
        return self.snapshot

    def polled_pods(self, found):
        return sorted(member.name for instance in self.poll(found).instances for member in instance.members)


@pytest.fixture
def cluster(cleanup):
    listing._summaries.clear()
    return cleanup(Cluster())


STACKS = {
    "kserve": lambda name: {"serving.kserve.io/inferenceservice": name, "component": "predictor"},
    "kserve-llm": lambda name: {
        f"{APP}/part-of": "llminferenceservice",
        "kserve.io/component": "workload",
        f"{APP}/name": name,
    },
    "llm-d": lambda name: {"llm-d.ai/inference-serving": "true", "llm-d.ai/model": name},
    "production-stack": lambda name: {
        f"{APP}/component": "serving-engine",
        "helm-release-name": name.split("-")[0],
        "model": name.split("-")[1],
    },
    "dynamo": lambda name: {
        "nvidia.com/dynamo-graph-deployment-name": name,
        "nvidia.com/dynamo-component-type": "worker",
    },
    "kubeai": lambda name: {f"{APP}/managed-by": "kubeai", "app": "model", "model": name},
    "aibrix": lambda name: {"model.aibrix.ai/name": name},
    "nim": lambda name: {f"{APP}/managed-by": "k8s-nim-operator", f"{APP}/part-of": "nim-service", f"{APP}/name": name},
    "rayservice": lambda name: {"ray.io/cluster": f"{name}-raycluster-x7k2p", "ray.io/serve": "true"},
    "raycluster": lambda name: {"ray.io/cluster": name},
    "leaderworkerset": lambda name: {f"{LWS}/name": name},
}


def test_each_stacks_workloads_are_found_with_exactly_their_own_pods(cluster):
    wanted = {}
    for stack, labels in STACKS.items():
        for name in (f"{stack.replace('-', '')}-chat", f"{stack.replace('-', '')}-code"):
            wanted[stack, name] = [cluster.add(f"{name}-x", labels(name)).name]
            if "ray.io/cluster" not in labels(name):  # only Ray's own nodes have that label
                cluster.add(f"{name}-bench", labels(name), kind="Job")
                cluster.add(f"{name}-router", labels(name), name="router", image="example/router:1", args=[])
    found = cluster.discover()
    assert {(workload.stack, workload.name): workload.pod_names for workload in found} == wanted
    assert {(workload.stack, workload.name): cluster.polled_pods(workload) for workload in found} == wanted


@pytest.mark.parametrize("stack", ["kserve", "rayservice", "raycluster", "leaderworkerset"])
def test_a_general_purpose_stack_needs_a_sign_of_an_engine(cluster, stack):
    cluster.add("other", STACKS[stack]("other"), **UNKNOWN_IMAGE)
    assert cluster.discover() == []


def test_the_workers_of_a_leader_worker_set_belong_to_their_leaders_workload(cluster):
    group = {f"{LWS}/name": "wide", f"{LWS}/group-index": "0"}
    leader = cluster.add("wide", group | STACKS["llm-d"]("chat") | {f"{LWS}/worker-index": "0"}, kind="StatefulSet")
    leader["metadata"]["annotations"] = {f"{LWS}/size": "2"}
    worker = cluster.add("wide-0", group | {f"{LWS}/worker-index": "1"}, kind="StatefulSet")
    [found] = cluster.discover()
    assert (found.name, set(cluster.polled_pods(found))) == ("chat", {leader.name, worker.name})


def test_only_containers_that_serve_a_model_are_engines(cluster):
    engines = {
        "sglang": {"image": "lmsysorg/sglang", "command": ["python3", "-m", "sglang.launch_server"]},
        "shell": {"image": "example/own", "command": ["sh", "-c", "cd /x && vllm serve org/train-router"]},
        "script": {"command": ["/start.sh"], "resources": GPU},
        "tgi": {"image": "ghcr.io/huggingface/text-generation-inference:3", "args": ["--model-id", "org/m"]},
        "ollama": {"image": "ollama/ollama:0.24.0"},
        "llama": {"image": "example/own", "command": ["/app/llama-server", "-m", "m.gguf"]},
        "nim": {"image": "nvcr.io/nim/meta/llama-3.1-8b-instruct:1"},
        "opted-in": {"image": "example/own", "annotations": {"gpulse.io/discover": "true"}},
    }
    others = {
        "router": {"image": "vllm/vllm-router:1", "args": ["--port", "8000"]},
        "proxy": {"command": ["python", "disagg_proxy.py"]},
        "bench": {"command": ["vllm", "bench", "serve"]},
        "batch": {"command": ["vllm", "run-batch", "-i", "in.jsonl"]},
        "trainer": {"command": ["torchrun", "grpo.py"], "resources": GPU},
        "idle": {"command": ["sleep", "infinity"], "resources": GPU},
        "rank": {"args": ["org/model", "--headless"]},
        "exporter": {"image": "nvcr.io/nvidia/k8s/dcgm-exporter:4", "resources": GPU},
        "client": {"image": "example/app", "args": ["--backend", "llama-server", "--url", "http://vllm:8000"]},
        "training": {"kind": "PyTorchJob"},
    }
    for name, container in (engines | others).items():
        cluster.add(name, **{"args": []} | container)
    assert {workload.name for workload in cluster.discover()} == set(engines)


def test_an_engines_default_port_is_used_only_if_its_pod_and_its_stack_give_none(cluster):
    ollama = {"image": "ollama/ollama", "args": [], "readinessProbe": None}
    cluster.add("announced", annotations={"model-pod-port": "8000"}, **ollama)
    cluster.add("plain", **ollama)
    urls = [cluster.poll(found).instances[0].url for found in cluster.discover()]
    assert urls == ["http://127.0.0.1:8000", "http://127.0.0.1:11434"]


def test_prefill_and_decode_are_one_workload_even_when_one_role_has_no_pod(cluster):
    prefill, decode = (
        cluster.add(f"chat-{role}", {"app": f"chat-{role}", "team": "ml"}, args=["m", "--disaggregation-mode", role])
        for role in ("prefill", "decode")
    )
    cluster.add("chat", {"app": "chat", "team": "ml"}, **UNKNOWN_IMAGE)
    [both] = cluster.discover()
    assert (both.name, both.roles, both.labels) == ("chat", ["decode", "prefill"], {"team": "ml"})
    cluster.pods.remove(prefill)
    [one] = cluster.discover()
    cluster.pods.append(prefill)
    assert (one.key, cluster.polled_pods(one)) == (both.key, [decode.name, prefill.name])


def test_workloads_with_the_same_labels_or_none_keep_their_own_pods_through_a_rollout(cluster):
    labels = {"app": "vllm", "version": "1", "helm.sh/chart": "vllm-1"}
    chat, large = cluster.add("chat", labels), cluster.add("chat-large", labels)
    bare, stateful = cluster.add("bare", kind=None), cluster.add("chat", kind="StatefulSet")
    found = {workload.workload: workload for workload in cluster.discover()}
    newer = cluster.add("chat", labels | {"version": "2", "helm.sh/chart": "vllm-2"}, revision="77fb")
    assert {name: cluster.polled_pods(discovered) for name, discovered in found.items()} == {
        "deployment/chat": [chat.name, newer.name],
        "deployment/chat-large": [large.name],
        "statefulset/chat": [stateful.name],
        f"pod/{bare.name}": [bare.name],
    }


def test_the_newest_pods_give_the_teams_labels_and_the_annotations(cluster):
    noise = {f"{APP}/managed-by": "Helm", "security.istio.io/tlsMode": "istio", "topology.kubernetes.io/zone": "a"}
    texts = {"ttft": "2s", "error-percent": "1", "gateway": "evil.example/x", "tttf": "1s", "discover": "maybe"}
    new = cluster.add("chat", noise | {"team": "search", "example.com/cost-center": "7"}, revision="77fb")
    new["metadata"] |= {"annotations": {f"gpulse.io/{name}": text for name, text in texts.items()}}
    old = cluster.add("chat", {"team": "ml"}, annotations={"gpulse.io/discover": "false"})
    old["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"
    cluster.add("code", annotations={"gpulse.io/discover": "False", "gpulse.io/gateway": "router:80"})
    chat, code = cluster.discover()
    assert chat.labels == {"team": "search", "example.com/cost-center": "7"}
    assert (chat.objectives, chat.gateway, chat.is_opted_out) == ({"ttft": "2s", "error_percent": "1"}, None, False)
    assert [note.split()[2] for note in chat.notes] == [
        f"gpulse.io/{name}:" for name in ("discover", "gateway", "tttf")
    ]
    assert (code.is_opted_out, code.gateway) == (True, "http://router.inference.svc:80")


@pytest.mark.parametrize("single_reads", [1, 200])
def test_a_spec_is_read_once_for_each_template(cluster, monkeypatch, single_reads):
    monkeypatch.setattr(listing, "_MAX_SINGLE_READS", single_reads)
    for name in ("chat", "chat", "code"):
        cluster.add(name)
    assert len(cluster.discover()) == 2
    cluster.add("chat")
    cluster.requests.clear()
    assert [len(workload.pod_names) for workload in cluster.discover()] == [3, 1]
    assert len(cluster.requests) == 1


@pytest.mark.parametrize(
    ("part", "answer", "reason"),
    [
        ("continue=", (500, {}), "status 500"),
        ("continue=", (410, {}), "expired"),
        ("continue=", {"items": [{"metadata": {"name": "x", "labels": ["app"]}}]}, "does not look like"),
        ("continue=", {"items": [{"metadata": {}}]}, "does not look like"),
        ("continue=", "<html>", "does not look like"),
        ("metadata.name", (503, {}), "status 503"),
        ("/other/", FORBIDDEN, "in the namespace other, .* pods is forbidden"),
    ],
)
def test_a_partial_list_is_an_error_with_its_reason(cluster, monkeypatch, part, answer, reason):
    monkeypatch.setattr(listing, "_METADATA_PAGE_SIZE", 1)
    cluster.add("chat"), cluster.add("code")
    cluster.failures[part] = answer
    with pytest.raises(PlatformError, match=reason):
        cluster.discover(namespaces=["inference", "other"])


@pytest.mark.parametrize("variable", ["PORT", "a}]}b"])
def test_managed_fields_are_skipped_whatever_they_contain(cluster, variable):
    fields = [{"manager": "helm", "fieldsV1": {f'k:{{"name":"{variable}"}}': {}}}]
    for name in ("chat", "code"):
        cluster.add(name, {"team": name})["metadata"]["managedFields"] = fields
    cluster.failures["pods"] = json.dumps({"items": cluster.pods}, separators=(",", ":"))
    assert [workload.labels for workload in cluster.discover()] == [{"team": "chat"}, {"team": "code"}]


def preempt(pod):
    pod.delete()["status"]["conditions"].append({"type": "DisruptionTarget", "status": "True"})


def lose_node(pod):
    pod["status"]["conditions"][0]["status"] = "False"


def stop_with_an_error_code(pod):
    pod.delete().exit(137)["status"]["phase"] = "Failed"


@pytest.mark.parametrize(
    ("end", "is_deleted"),
    [
        (lambda pod: pod, True),
        (lambda pod: pod.delete(), True),
        (lambda pod: pod.exit().wait().delete(), True),
        (stop_with_an_error_code, True),
        (lambda pod: pod.evict(), False),
        (preempt, False),
        (lose_node, False),
    ],
)
def test_with_only_pods_to_go_by_the_way_they_ended_tells_deleted_from_lost(cluster, end, is_deleted):
    cluster.answers |= {"deployments": FORBIDDEN, "statefulsets": FORBIDDEN}
    cluster.add("chat").evict()
    pod = cluster.add("chat")
    [found] = cluster.discover()
    assert not cluster.poll(found).is_deleted
    end(pod)
    assert cluster.poll(found).is_deleted == (is_deleted and "deletionTimestamp" in pod["metadata"])
    cluster.pods.clear()
    assert [cluster.poll(found).is_deleted for _ in range(2)] == [is_deleted] * 2


def test_a_pod_that_never_finishes_terminating_is_not_taken_for_a_deletion(cluster):
    cluster.answers |= {"deployments": FORBIDDEN, "statefulsets": FORBIDDEN}
    cluster.add("chat", kind="StatefulSet").delete()
    [found] = cluster.discover()
    assert cluster.poll(found).is_deleted
    cluster.now += timedelta(minutes=6)
    assert not cluster.poll(found).is_deleted


def test_the_owners_object_decides_where_it_can_be_read(cluster):
    pod = cluster.add("chat", {"app": "chat"})
    [found] = cluster.discover()
    pod.evict()
    cluster.poll(found)
    cluster.pods.clear()
    cluster.lists["deployments"] = [workload(1)]
    assert (cluster.poll(found).desired, cluster.snapshot.is_deleted) == (1, False)
    cluster.answers["deployments"] = (500, {})
    assert not cluster.poll(found).is_deleted
    del cluster.answers["deployments"]
    cluster.lists["deployments"][0]["metadata"]["name"] = "another-with-the-same-labels"
    assert cluster.poll(found).is_deleted
