"""GPUs from a real Prometheus. It has ten minutes of scrapes, 30 s apart, which the rig's clock walks through."""

import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from endpoints.discovery.service import remove_rule
from endpoints.models import DiscoveryRule
from endpoints.snapshot_loader import load_snapshot
from fleet import enrolment, exporters
from fleet.cached_rows import current_nodes
from fleet.models import Node
from gpulse.capacity.allocation.classify import classify_gpus
from gpulse.clients.platforms.base import Instance, InstanceMember, InstancePhase, PlatformSnapshot
from gpulse.clients.prometheus import api, gpus
from gpulse.core.models import Sample
from probes import discovery
from probes.exporter_scrapes import claim_scrapes
from tests.prometheus.conftest import result_of
from tests.prometheus.past import Past
from tests.support.rig import gpu
from tests.support.scripted_server import ScriptedServer

START = int(time.time())
ALWAYS = range(START - 155, START + 900, 30)
EARLY, LATE = ALWAYS[:7], ALWAYS[7:]  # the change comes after START + 25
FIGURES = {"FB_FREE": 80000, "FB_USED": 1000, "FB_RESERVED": 559, "GPU_UTIL": 7}


def add_gpu(past, case, uuid, times=ALWAYS, figures=FIGURES, **labels):
    labels = {"case": case, "job": "dcgm", "instance": f"{uuid}:9400", "UUID": f"GPU-{uuid}", "gpu": 0} | labels
    for name, value in figures.items():
        past.add(f"DCGM_FI_DEV_{name}", {"modelName": "NVIDIA H100 80GB HBM3", **labels}, times, value)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    past, own = Past(), {"namespace": "gpu-operator", "pod": "monitor-x7k2p"}
    past.add("up", {"job": "dcgm", "instance": "a:9400", **own}, ALWAYS, 1)
    add_gpu(past, "dying", "steady", Hostname="steady")
    add_gpu(past, "dying", "dead", EARLY, Hostname="dead")
    add_gpu(past, "dying", "scaled-down", EARLY, Hostname="scaled-down")
    add_gpu(past, "dying", "long-dead", [START - 140, START - 110], Hostname="long-dead")
    for node, times in (("steady", ALWAYS), ("dead", ALWAYS), ("scaled-down", range(START - 425, START - 200, 30))):
        past.add("kube_node_info", {"node": node}, times, 1)

    held = {**own, "Hostname": "a", "exported_namespace": "prod"}
    add_gpu(past, "pods", "a", EARLY, FIGURES | {"GPU_UTIL": 99}, **held, exported_pod="chat-old")
    add_gpu(past, "pods", "a", LATE, **held, exported_pod="chat-new")
    add_gpu(past, "pods", "a1", **own, Hostname="a", instance="a:9400", gpu=1)
    add_gpu(past, "pods", "b", Hostname="b", namespace="prod", pod="honoured")

    for replica, shift in (("0", 0), ("1", 11)):
        add_gpu(past, "twice", "c", [at + shift for at in ALWAYS], Hostname="c", prometheus_replica=replica)
    add_gpu(past, "twice", "c", [at + 3 for at in ALWAYS], {"GPU_UTIL": 7}, Hostname="c", job="few", instance="c:80")

    for pod, times in (("nvidia-dcgm-exporter-aaaaa", EARLY), ("nvidia-dcgm-exporter-bbbbb", LATE)):
        add_gpu(past, "names", "d", times, Hostname=pod, instance=pod)
    add_gpu(past, "names", "5", Hostname="dcgm-exporter-ccccc", pod="dcgm-exporter-ccccc")
    past.add("kube_pod_info", {"pod": "dcgm-exporter-ccccc", "node": "e"}, ALWAYS, 1)
    add_gpu(past, "names", "f", Hostname="dcgm-exporter-ddddd", kubernetes_node="f")
    add_gpu(past, "names", "g", Hostname="0123456789ab")
    for cluster, uuid in (("east", "6"), ("west", "7")):
        add_gpu(past, "names", uuid, Hostname="twin", instance="10.0.0.1:9400", cluster=cluster)

    add_gpu(past, "kinds", "new", figures={"GPU_TEMP_CELSIUS": 41}, hostname="new")
    amd = {"case": "kinds", "instance": "mi:5000", "hostname": "mi", "gpu_id": 0, "serial_number": 692251001124}
    past.add("amd_gpu_junction_temperature", amd, ALWAYS, 52)

    add_gpu(past, "lost", "h", Hostname="h")
    add_gpu(past, "lost", "h1", EARLY, Hostname="h", instance="h:9400", gpu=1)
    with past.served(tmp_path_factory.mktemp("prometheus")) as served:
        yield served


@pytest.fixture
def read(rig, url, set_rule, monkeypatch):
    """Returns a function that sets the rule to one of the cases, and runs it once."""
    real_time = api.Prometheus.time

    async def rigs_time(prometheus):
        await real_time(prometheus)
        return rig.now.timestamp()

    def poll():
        claim_scrapes(rig.now)
        for job in discovery.claim_rules(rig.now):
            discovery.record_run(job, result_of(job), rig.now)

    def start(case, **settings):
        set_rule(**{"url": url, "selector": f'case="{case}"', **settings})
        poll()

    monkeypatch.setattr(api.Prometheus, "time", rigs_time)
    rig.now = datetime.fromtimestamp(START, UTC)
    rig.after_step.append(poll)
    return start


def names():
    return sorted(node.name for node in current_nodes())


def holders(name):
    return [[claim.holder for claim in card.allocations or ()] for card in Node.objects.get(name=name).report.gpus]


def test_a_dead_exporters_node_pages_and_its_old_readings_are_not_stored_as_new(rig, read):
    read("dying")
    assert names() == ["dead", "scaled-down", "steady"]
    rig.run(200)
    dead = Node.objects.get(name="dead")
    assert abs(dead.last_seen.timestamp() - EARLY[-1]) < 2
    assert Sample.objects.filter(series=dead.series).count() == 2
    [incident] = rig.open()
    assert (incident.rule, incident.summary) == ("node-silent", "dead's dcgm-exporter cannot be read")
    assert (names(), len(rig.ever())) == (["dead", "steady"], 1)


def test_a_gpu_is_held_by_the_pod_of_its_newest_scrape_and_never_by_the_exporters(rig, read):
    read("pods")
    assert (holders("a"), holders("b")) == ([["prod/chat-old"], []], [["prod/honoured"]])
    rig.run(60)
    assert holders("a") == [["prod/chat-new"], []]
    assert Node.objects.get(name="a").report.gpus[0].utilization_percent == 7

    pod = Instance(key="chat-new", phase=InstancePhase.READY, members=[InstanceMember(name="chat-new", node="a")])
    platform = rig.endpoint(url=None, kubernetes={"namespace": "prod", "selector": "app=chat"})
    platform.answer = PlatformSnapshot(instances=[pod], desired=1, form="kubernetes")
    rig.run(20)
    assert [card.uuid for card in rig.view().gpus] == ["GPU-a"]
    cards = classify_gpus(load_snapshot(rig.now))
    assert [card.gpu.uuid for card in cards if any(holder.endpoint == "chat" for holder in card.holders)] == ["GPU-a"]


def test_a_gpu_that_is_scraped_three_times_is_one_gpu_with_all_its_readings(rig, read):
    read("twice")
    for _ in range(3):
        rig.run(30, 10)
        [card] = Node.objects.get().report.gpus
        assert (card.memory_used_bytes, card.utilization_percent) == (1000 * 2**20, 7)
    assert rig.ever() == []


def test_a_node_is_named_after_its_machine_and_outlasts_its_exporters_pod(rig, read):
    read("names")
    expected = ["e", "f", "g", "nvidia-dcgm-exporter-aaaaa", "twin", "twin.west"]
    assert names() == expected
    rig.run(200)
    assert (names(), rig.ever()) == (expected, [])


def test_new_dcgm_names_and_amd_are_read_even_if_each_response_must_be_small(read, monkeypatch):
    monkeypatch.setattr(api, "MAX_JSON_BYTES", 500)
    read("kinds")
    found = {node.name: (node.is_amd, node.report.gpus[0].temperature_celsius) for node in current_nodes()}
    assert found == {"mi": (True, 52), "new": (False, 41)}


@pytest.mark.parametrize("seconds", [12, 55])
def test_nodes_keep_reporting_when_prometheus_is_slow_to_read(rig, read, monkeypatch, seconds):
    read("pods")
    for _ in range(3):
        rig.now = DiscoveryRule.objects.get().due_at
        [job] = discovery.claim_rules(rig.now)
        monkeypatch.setattr(gpus, "time", SimpleNamespace(monotonic=iter([0, seconds]).__next__))
        result, ended = result_of(job), rig.now + timedelta(seconds=seconds)
        were_live = [node.is_live(ended) for node in Node.objects.all()]
        discovery.record_run(job, result, ended)
    assert were_live == [True, True]
    assert not Node.objects.exclude(scrape_trouble="").exists()


def test_a_gpu_whose_series_end_is_lost(rig, read):
    read("lost")
    rig.run(150)
    assert [incident.rule for incident in rig.open()] == ["gpu-lost"]


def test_an_agent_or_an_exporter_entry_wins(rig, read):
    def start_agent(name, uuid):
        agent = rig.node(name)
        agent.gpus = [gpu(uuid)]
        agent.send()

    start_agent("agents-name", "GPU-5")
    read("names")
    assert "e" not in names()
    assert [skipped.reason for skipped in DiscoveryRule.objects.get().findings.skipped] == [
        "it is already read by its agent, as agents-name"
    ]
    request = enrolment.EnrolRequest(name="f", claim="c" * 64)
    enrolment.enrol(request, may_replace=False, address="10.0.0.6", now=rig.now)
    exporters.add(exporters.ExporterSpec(name="g", dcgm="g:9400"))
    start_agent("later", "GPU-6")
    rig.run(60)
    assert sorted(node.name for node in current_nodes() if node.prometheus_rule_id) == [
        "nvidia-dcgm-exporter-aaaaa",
        "twin.west",
    ]
    assert (Node.objects.get(name="f").last_seen.timestamp() < START) and "twin" not in names()


def test_a_narrower_selector_and_a_removed_rule_retire_nodes_quietly(rig, read):
    read("pods")
    read("pods", selector='case="pods", Hostname="b"')
    assert names() == ["b"]
    remove_rule(DiscoveryRule.objects.get())
    rig.run(150)
    assert (names(), Node.objects.count(), rig.ever()) == ([], 2, [])


def test_a_prometheus_that_is_away_is_one_incident_and_changes_nothing(rig, read, url, monkeypatch):
    read("pods")
    before = list(Node.objects.values())
    with ScriptedServer() as wrong, monkeypatch.context() as patch:
        patch.setattr(api, "Prometheus", lambda _, client, real=api.Prometheus: real(wrong.url, client))
        rig.run(360, 30)
    [incident] = rig.open()
    assert "Prometheus returned 404" in incident.summary + " ".join(incident.evidence)
    assert list(Node.objects.values()) == before
    rig.run(180, 30)
    assert (rig.open(), len(rig.ever())) == ([], 1)


def test_a_selector_that_matches_nothing_is_an_error_unless_gpus_are_not_wanted(read):
    read("typo")
    assert "no recent DCGM or AMD series" in DiscoveryRule.objects.get().last_error
    read("typo", gpus=False)
    assert DiscoveryRule.objects.get().last_error == ""
