"""A `kubernetes` rule keeps endpoints in step with a stand-in cluster."""

import pytest

from endpoints.discovery.retirement import remove_endpoint, restore_endpoint
from endpoints.models import Change, DiscoveryRule, Endpoint
from gpulse.alerts.models import Incident
from gpulse.fleetfile.export import export_fleet
from probes import discovery
from tests.endpoints.discovery.cluster import FORBIDDEN, apply
from tests.support.rig import FakePlatform


def names():
    return list(Endpoint.objects.values_list("name", flat=True))


def test_workloads_become_endpoints_whose_names_never_change(rig, cluster):
    cluster.deploy("chat", annotations={"gpulse.io/ttft": "300ms", "gpulse.io/itl": "soon"}, team="search")
    cluster.deploy("embed", "a"), cluster.deploy("embed", "b")
    cluster.deploy("private", annotations={"gpulse.io/discover": "false"})
    rig.run(10)
    assert names() == ["chat", "embed.a", "embed.b"]
    chat = Endpoint.objects.get(name="chat")
    assert {"namespace": "inference", "team": "search", "site": "a"}.items() <= chat.spec.labels.items()
    assert chat.settings["objectives"] == {"ttft": "0.3s", "itl": "0.09s"}
    assert (chat.state, chat.credentials.platform, chat.credentials.api_key) == (
        "serving",
        "cluster-secret",
        "engine-secret",
    )
    assert "annotation for itl is ignored" in DiscoveryRule.objects.get().findings.notes[0]
    cluster.deploy("chat", "b")
    rig.run(30, 10)
    assert names() == ["chat", "chat.b", "embed.a", "embed.b"]


def test_an_unchanged_cluster_writes_only_the_rules_own_state(rig, cluster, django_assert_max_num_queries):
    cluster.deploy("chat")
    rig.run(10)
    [job] = discovery.claim_rules(DiscoveryRule.objects.get().due_at)
    with django_assert_max_num_queries(12) as captured:
        discovery.record_run(job, FakePlatform().read(job), job.claimed_at)
    writes = [query["sql"] for query in captured if query["sql"].startswith(("UPDATE", "INSERT", "DELETE"))]
    assert len(writes) == 1 and "discoveryrule" in writes[0]


@pytest.mark.parametrize("may_list_deployments", [True, False])
def test_a_deleted_workload_retires_without_a_page_and_comes_back_with_its_history(rig, cluster, may_list_deployments):
    if not may_list_deployments:
        cluster.answers |= {"deployments": FORBIDDEN, "statefulsets": FORBIDDEN}
    pod = cluster.deploy("chat")
    rig.run(20)
    pk = Endpoint.objects.get().pk
    pod.delete()
    rig.run(10)
    cluster.undeploy(pod)
    rig.run(70, 5)
    assert (names(), rig.ever()) == ([], [])
    assert Endpoint.with_retired.get().encrypted_credentials == ""
    cluster.deploy("chat")
    rig.run(40)
    assert (Endpoint.objects.get().pk, rig.state(), rig.ever()) == (pk, "serving", [])


def test_a_workload_that_loses_its_pods_pages_until_it_is_deleted(rig, cluster):
    pod = cluster.deploy("chat")
    rig.run(20)
    cluster.lose(pod)
    rig.run(200)
    assert (names(), [incident.rule for incident in rig.open()]) == (["chat"], ["endpoint-down"])
    cluster.lists["deployments"].clear()
    rig.run(60)
    assert (names(), rig.open()) == ([], [])
    assert "has retired: its workload was deleted" in Incident.objects.get().resolution


@pytest.mark.parametrize("answer", [FORBIDDEN, {"items": []}], ids=["refused", "filtered"])
def test_a_list_that_cannot_be_trusted_retires_nothing_and_is_an_incident(rig, cluster, answer):
    cluster.deploy("chat")
    rig.run(10)
    cluster.answers["pods"] = lambda query: {"items": cluster.pods} if "labelSelector" in query else answer
    rig.run(270, 15)
    assert (names(), rig.state()) == (["chat"], "serving")
    assert [incident.rule for incident in rig.open()] == ["discovery-failing"]
    cluster.answers.clear()
    rig.run(60, 15)
    assert rig.open() == []


def test_an_entry_written_by_hand_wins_by_its_name_or_its_pods(rig, cluster):
    apply("endpoints: [{name: early, url: 'http://gpu-1:8000'}]")
    cluster.deploy("early"), cluster.deploy("named"), cluster.deploy("covered")
    pod = cluster.deploy("addressed")
    rig.run(10)
    pk = Endpoint.objects.get(name="named").pk
    apply(f"""
endpoints:
  - {{name: named, url: 'http://gpu-2:8000'}}
  - {{name: direct, url: '{pod.url}'}}
  - {{name: mine, kubernetes: {{api_url: '{cluster.url}', namespace: inference, selector: app=covered}}}}
""")
    rig.run(70)
    assert names() == ["direct", "early", "mine", "named"]
    named = Endpoint.objects.get(name="named")
    assert (named.pk, named.discovery_key, named.encrypted_credentials) == (pk, "", "")
    assert DiscoveryRule.objects.get().findings.counts == {"endpoints": 0, "skipped": 4}


def test_an_entry_that_reaches_the_cluster_by_another_url_also_wins(rig, cluster):
    cluster.deploy("chat")
    other_url = cluster.url.replace("127.0.0.1", "localhost")
    rig.endpoint("mine", None, kubernetes=cluster.settings | {"api_url": other_url})
    rig.run(40)
    assert names() == ["mine"]


def test_a_change_gets_a_final_verdict_when_its_endpoint_retires(rig, cluster):
    cluster.deploy("chat")
    rig.run(10)
    marker = Change.objects.create(endpoint=Endpoint.objects.get(), at=rig.now, kind="marker", summary="v2")
    rig.run(10)
    apply("endpoints: []", prune=True)
    marker.refresh_from_db()
    assert marker.is_final and "retired" in marker.assessment.reason


def test_export_and_prune_leave_discovered_endpoints_alone_until_their_rule_goes(rig, cluster):
    cluster.deploy("chat")
    rig.run(10)
    exported = export_fleet()
    assert "chat" not in exported and "-secret" not in exported and "kubernetes.token, settings.api_key" in exported
    assert apply(exported, prune=True) == {"discovery rule kubernetes": "unchanged"}
    assert apply("endpoints: []", prune=True, dry_run=True) == {"discovery rule kubernetes": "removed"}
    assert names() == ["chat"]
    apply("endpoints: []", prune=True)
    assert (names(), Endpoint.with_retired.count(), DiscoveryRule.objects.count()) == ([], 1, 0)
    apply(cluster.rule)
    rig.run(10)
    assert (names(), Endpoint.with_retired.count()) == (["chat"], 1)


def test_secrets_do_not_follow_a_rule_to_another_server(cluster):
    [result] = apply("discover: [{kubernetes: {api_url: 'https://127.0.0.1:1'}}]").values()
    assert "keys dropped" in result and DiscoveryRule.objects.get().encrypted_credentials == ""


def test_an_endpoint_that_was_removed_by_hand_stays_away_until_it_is_restored(rig, cluster):
    cluster.deploy("chat")
    rig.run(10)
    remove_endpoint(Endpoint.objects.get())
    rig.run(30, 15)
    assert names() == []
    restore_endpoint(Endpoint.with_retired.get())
    rig.run(30, 15)
    assert names() == ["chat"]
