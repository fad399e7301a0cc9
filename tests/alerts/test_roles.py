"""Prefill and decode replicas as one endpoint, and one endpoint whose replicas serve two models."""

from datetime import timedelta

import pytest

from endpoints.history import history_of
from endpoints.latency.history import TrafficHistory, serving_replicas
from endpoints.latency.summary import endpoint_latency, replica_latency
from endpoints.models import Change
from gpulse.capacity.forecast import inputs
from gpulse.simulator.batching.traces import Request
from tests.support.kubernetes import FakeCluster, workload
from tests.support.replay import Replay
from tests.support.rig import FakeServer

ROLE = "llm-d.ai/role"


@pytest.fixture
def cluster(rig, cleanup):
    cluster = cleanup(FakeCluster(rig))
    rig.configure(pending="10s", stable_after="20s")
    rig.endpoint(url=None, kubernetes=cluster.settings)
    return cluster


def add(cluster, deployment, labels=None, model="org/model", revision="a", flags=(), age=7200):
    number = len(cluster.clock.servers) + 2
    labels = {"pod-template-hash": revision, **(labels or {})}
    pod = cluster.pod(f"{deployment}-{revision}-{number}", labels, [model, *flags], age)
    pod["metadata"]["ownerReferences"] = [{"kind": "ReplicaSet", "name": f"{deployment}-{revision}"}]
    pod["status"]["podIP"] = f"127.0.0.{number}"
    pod.server = cluster.clock.servers[f"http://127.0.0.{number}:8000"] = FakeServer(model)
    return pod


def split(cluster):
    prefill = add(cluster, "p", {ROLE: "prefill"}, flags=["--max-num-seqs=4"])
    decode = add(cluster, "d", {ROLE: "decode"})
    cluster.clock.run(20, 10)
    return {"prefill": prefill, "decode": decode}


def changes():
    return list(Change.objects.values_list("summary", flat=True))


def test_only_the_router_of_a_split_endpoint_gets_generation_probes(rig, cluster):
    rig.endpoint(url="http://router:80", kubernetes=cluster.settings, probe="auto")
    split(cluster)
    rig.run(20, 10)
    view = rig.view()
    assert {replica.role: replica.observation.probes for replica in view.replicas} == {"prefill": [], "decode": []}
    assert (view.row.state, view.latency("ttft_ms"), rig.ever(), changes()) == ("serving", 50, [], [])


def test_pods_labelled_decode_with_no_prefill_are_an_ordinary_endpoint(rig, cluster):
    add(cluster, "d", {ROLE: "decode"})
    rig.run(20, 10)
    [replica] = rig.view().replicas
    assert (rig.state(), replica.role, len(replica.observation.probes)) == ("serving", None, 1)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_role_whose_pods_are_gone_is_an_outage_until_they_return(rig, cluster, role):
    pod = split(cluster)[role]
    cluster.pods.remove(pod)
    rig.run(30, 10)
    [incident] = rig.open()
    assert (incident.severity, incident.summary) == ("critical", f"chat is down: it has no {role} pod left")
    cluster.pods.append(pod)
    rig.run(50, 10)
    assert (rig.state(), rig.open(), changes()) == ("serving", [], [])


def test_a_listed_role_that_fails_is_an_outage(rig):
    replicas = [{"url": "http://a:8000", "role": "prefill"}, "http://b:8000"]
    prefill, _ = rig.endpoint(url=None, replicas=replicas)
    rig.run(10, 10)
    prefill.close_port()
    rig.run(60, 10)
    [incident] = rig.open()
    assert (incident.severity, incident.summary[:21]) == ("critical", "chat is down: prefill")


@pytest.mark.parametrize(
    ("new_label", "prefill_workloads", "state"), [("both", 1, "serving"), (None, 0, "serving"), (None, 1, "down")]
)
def test_going_back_to_an_unsplit_deployment_is_no_outage(rig, cluster, new_label, prefill_workloads, state):
    cluster.pods.remove(split(cluster)["prefill"])
    cluster.lists["deployments"] = [workload(1), *[workload(1, {"app": "chat", ROLE: "prefill"})] * prefill_workloads]
    if new_label:
        add(cluster, "d", {ROLE: new_label}, revision="b", age=0).start()
    rig.run(30, 10)
    assert (rig.state(), bool(rig.ever())) == (state, state == "down")


def test_the_first_prefill_pods_load_without_an_outage(rig, cluster):
    add(cluster, "d")
    rig.run(10, 10)
    prefill = add(cluster, "p", {ROLE: "prefill"}, flags=["--max-num-seqs=4"], age=0).start()
    rig.run(20, 10)
    assert rig.state() == "serving"
    prefill.ready()
    rig.run(20, 10)
    roles = {replica.role for replica in rig.view().replicas}
    assert (rig.state(), roles, rig.ever(), changes()) == ("serving", {"prefill", "decode"}, [], [])


def replay_split(rig, prompt_tokens, **settings):
    """Send each request to the first replica for one token, and to the second for all of them."""
    trace = [
        Request(20 + second + delay, *lengths, conversation=2 * second + bool(delay))
        for second in range(400)
        for delay, lengths in ((0, (prompt_tokens, 1)), (0.1, (20, 10)))
    ]
    urls = [server.url for server in Replay(rig, replicas=2, trace=trace).servers]
    rig.endpoint(url=None, replicas=[{"url": urls[0], "role": "prefill"}, urls[1]], **settings)


def test_a_request_that_passes_through_both_roles_counts_once(rig):
    replay_split(rig, 20)
    start = rig.now
    rig.run(80, 10)
    view = rig.view()
    _, decode = view.replicas
    history = TrafficHistory([row.pk for row in serving_replicas([view.row.pk], start)], start, rig.now).total()
    assert 59 <= history.counters["completed"] <= 61
    both, *roles = endpoint_latency(view, rig.now), *(replica_latency(replica, rig.now) for replica in view.replicas)
    assert (both.requests, both.itl_ms) == (roles[1].requests, roles[1].itl_ms)
    lines = history_of(view.row, start, rig.now).lines
    assert [line.subject for line in lines if line.metric == "requests_per_second"] == [decode.row.key]
    assert (inputs.serving_replicas(view), view.row.state, rig.ever()) == ([decode], "serving", [])


def test_slow_prefill_misses_the_ttft_objective(rig):
    replay_split(rig, 6000, objectives={"ttft": "100ms"})
    rig.seconds_until(lambda: rig.open("latency"), limit=400, step=10)
    assert rig.open("latency")[0].fix.endswith("add prefill replicas.")


@pytest.mark.parametrize("is_gone", [True, False])
def test_a_selector_that_matches_two_models_is_flagged_and_the_loss_of_one_pages(rig, cluster, is_gone):
    add(cluster, "llama", {"model": "llama"}, "org/llama")
    rig.run(10, 10)
    qwen = add(cluster, "qwen", {"model": "qwen"}, "org/qwen", age=0)
    rig.run(40, 10)
    [incident] = rig.open()
    assert incident.snippet == 'selector: "app=chat,model=llama"\nselector: "app=chat,model=qwen"'
    assert (rig.state(), changes()) == ("serving", [])
    cluster.pods.remove(qwen) if is_gone else qwen.server.close_port()
    rig.run(40, 10)
    assert "org/qwen" in rig.open("endpoint-down")[0].summary
    rig.endpoint(url=None, kubernetes=cluster.settings | {"selector": "app=chat,model=llama"})
    rig.run(50, 10)
    assert (rig.state(), rig.open(), changes()) == ("serving", [], [])


@pytest.mark.parametrize("deployment", ["chat", "green"])
def test_a_rollout_to_another_model_is_a_change_and_no_outage(rig, cluster, deployment):
    old = add(cluster, "chat", model="org/old")
    rig.run(20, 10)
    add(cluster, deployment, model="org/new", revision="b", age=0)
    rig.run(30, 10)
    cluster.pods.remove(old)
    rig.run(30, 10)
    assert rig.ever() == [("mixed-models", "mixed-models")] * (deployment == "green")
    assert "The served model changed from org/old to org/new" in changes()


def test_listed_replicas_are_flagged_for_a_second_model_but_not_for_adapters_or_a_rollout(rig):
    rig.configure(pending="10s")
    first, second = rig.endpoint(url=None, replicas=["http://a:8000", "http://b:8000"])
    second.identity = second.identity.model_copy(update={"models": ["org/model", "sql-adapter"]})
    rig.run(30, 10)
    first.identity = FakeServer("org/new").identity
    rig.run(30, 10)
    assert (rig.ever(), changes()) == ([], ["The served model changed from org/model to org/new"])
    rig.now += timedelta(hours=1)
    rig.run(40, 10)
    assert rig.open("mixed-models")[0].summary == "chat's replicas serve 2 different models: org/model, org/new"
    first.close_port()
    rig.run(20, 10)
    assert (rig.state(), len(changes())) == ("down", 1)


def test_a_role_that_keeps_crashing_pages_and_is_named(rig, cluster):
    pod = split(cluster)["prefill"]
    pod.exit().wait()
    pod.server.close_port()
    rig.run(30, 10)
    [incident] = rig.open()
    assert (rig.state(), incident.severity) == ("crash-looping", "critical")
    assert "prefill" in incident.summary


def test_a_role_that_hangs_pages_and_is_named(rig, cluster):
    split(cluster)["prefill"].server.running = 2
    rig.run(80, 10)
    [incident] = rig.open()
    assert (rig.state(), incident.severity) == ("stuck", "critical")
    assert "prefill" in incident.summary
