import pytest

from gpulse.clients.platforms.base import InstancePhase, PlatformError
from gpulse.clients.platforms.kubernetes import api
from gpulse.clients.platforms.kubernetes.selectors import matches
from tests.support.kubernetes import workload
from tests.support.scripted_server import FIXTURES, HANG


def recorded(name):
    return (FIXTURES / "kubernetes" / name).read_text()


def page(pods, token=""):
    return {"kind": "PodList", "metadata": {"continue": token}, "items": pods}


def test_a_recorded_list_is_read_pod_by_pod(cluster):
    cluster.answers["pods"] = recorded("pods.json")
    snapshot = cluster.read()
    assert {instance.key: (instance.phase, instance.restarts, instance.url) for instance in snapshot.instances} == {
        "vllm-crashloop": (InstancePhase.CRASH_LOOPING, 5, "http://127.0.0.1:8000"),
        "vllm-healthy": (InstancePhase.READY, 0, "http://127.0.0.1:8000"),
        "vllm-loading": (InstancePhase.STARTING, 0, "http://127.0.0.1:8000"),
        "vllm-oomkilled": (InstancePhase.FAILED, 0, "http://127.0.0.1:8000"),
        "vllm-unschedulable": (InstancePhase.BLOCKED, 0, None),
    }
    assert {termination.instance: termination.is_oom_kill for termination in snapshot.terminations} == {
        "vllm-crashloop": True,
        "vllm-oomkilled": True,
    }
    assert {request.method for request in cluster.requests} == {"GET"}


def test_pages_are_followed_through_an_empty_one(cluster):
    pages = {"": page([cluster.pod("a")], "x=="), "x==": page(None, "y"), "y": page([cluster.pod("b")])}
    cluster.answers["pods"] = lambda query: pages[query.get("continue", "")]
    assert [instance.key for instance in cluster.read().instances] == ["a", "b"]


def test_an_expired_list_starts_again_without_its_old_pages(cluster):
    answers = iter([page([cluster.pod("gone")], "x"), (410, {}), page([cluster.pod("new")])])
    cluster.answers["pods"] = lambda query: next(answers)
    assert [instance.key for instance in cluster.read().instances] == ["new"]
    assert "continue" not in cluster.asked("pods")[-1]


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ((401, recorded("error-401.json")), "refuses the token"),
        ((403, recorded("error-403.json")), 'cannot list resource "pods"'),
        ((400, {"message": "unable to parse requirement"}), "rejects the selector"),
        ((410, {}), "status 410"),
        ((500, ""), "status 500"),
        ((302, "", {"Location": "/elsewhere"}), "redirect"),
        ("<html>", "does not look like one from Kubernetes"),
        ({"kind": "Status"}, "does not look like one from Kubernetes"),
        ({"items": [7]}, "does not look like one from Kubernetes"),
        ({"items": [{"name": "not a pod"}]}, "does not look like one from Kubernetes"),
        (page([], "again"), "over 3 pages"),
    ],
)
def test_a_list_that_fails_gives_its_reason(cluster, monkeypatch, answer, reason):
    monkeypatch.setattr(api, "_MAX_PAGES", 3)
    cluster.answers["pods"] = answer
    with pytest.raises(PlatformError, match=reason):
        cluster.read()


def test_listing_pods_is_the_only_right_that_it_needs_and_a_refusal_is_remembered(cluster):
    cluster.answers |= dict.fromkeys(["log", "events"], (403, {}))
    pod = cluster.pod().restart(137)
    assert len(cluster.read().terminations) == 1
    pod.restart(137)
    snapshot = cluster.read(after=60)
    assert len(snapshot.terminations) == 1
    assert [note.split()[0] for note in snapshot.notes] == ["pods/log", "events"]
    assert len(cluster.asked("log")) == len(cluster.asked("events")) == 1

    cluster.answers.clear()
    assert cluster.read(after=600).notes == []


def test_a_log_that_hangs_does_not_fail_the_reading(cluster, monkeypatch):
    monkeypatch.setattr(api, "OPTIONAL_DEADLINE_SECONDS", 0.1)
    cluster.answers["log"] = HANG
    cluster.pod("a"), cluster.pod("b")
    snapshot = cluster.read()
    assert [instance.phase for instance in snapshot.instances] == [InstancePhase.READY] * 2
    assert "no response" in snapshot.notes[0]


def test_scaled_to_zero_is_told_from_a_wrong_selector(cluster):
    cluster.lists["deployments"] = [workload(0), workload(4, {"app": "other"})]
    assert cluster.read().desired == 0
    assert cluster.read(selector="app=typo").desired is None


def test_a_quota_that_keeps_pods_from_being_made_is_quoted(cluster):
    failure = {"type": "ReplicaFailure", "status": "True", "message": "exceeded quota: gpus"}
    cluster.lists["deployments"] = [workload(2, conditions=[failure])]
    snapshot = cluster.read()
    assert (snapshot.desired, snapshot.notes) == (2, ["chat cannot make its pods: exceeded quota: gpus"])


@pytest.mark.parametrize(
    ("selector", "holds"),
    [
        ("app==chat, tier", True),
        ("app in (a, chat),!canary,zone!=b", True),
        ("app notin (chat)", False),
        ("app=chat,!tier", False),
        ("app=", False),
    ],
)
def test_a_selector_is_matched_against_a_template(selector, holds):
    assert matches(selector, {"app": "chat", "tier": "gpu"}) is holds


def test_a_list_that_is_too_long_or_too_deep_is_refused(cluster, monkeypatch):
    monkeypatch.setattr(api, "MAX_ITEMS", 3)
    for answer, said in (
        (page([cluster.pod("a")] * 4), "over 3 items on one page"),
        (page([cluster.pod("a")] * 2, "more"), "pods has over 3 items"),
        ('{"items": ' + "[" * 100 + "]" * 100 + "}", "nested more than 64 deep"),
    ):
        cluster.answers["pods"] = answer
        with pytest.raises(PlatformError, match=said):
            cluster.read()
