import json
from datetime import timedelta

import pytest

from fleet.history import history_of
from fleet.ingest.inventory import forget_missing_gpus
from fleet.ingest.reports import REFUSED_COUNTERS, ingest, open_envelope
from fleet.models import Event, Gpu, Node, Transport
from gpulse.core import heartbeats
from gpulse.core.models import Sample
from gpulse.core.timeseries import store
from gpulse.protocol.envelope import MAX_REPORT_BYTES, REPORT_PATH, Envelope
from gpulse.protocol.report import XidEvent
from tests.support.rig import gpu


def temperature(node):
    return node.row.reading("GPU-0").temperature_celsius


def temperatures(rig, node):
    lines = history_of(node.row, rig.now - timedelta(hours=1), rig.now).lines
    return [value for line in lines if line.metric == "temperature_celsius" for value in line.values if value]


def signed(node, text):
    return Envelope.seal(node.name, node.key, text).model_dump_json()


def edited(node, **changes):
    return signed(node, json.dumps(node.report().model_dump() | changes))


BAD_REPORTS = {
    "empty": (lambda node: "", 400, "malformed"),
    "binary": (lambda node: b"\xff\xfe\0", 400, "malformed"),
    "deeply nested": (lambda node: "[" * 100_000, 400, "malformed"),
    "signed nonsense": (lambda node: signed(node, "{"), 400, "malformed"),
    "negative memory": (lambda node: edited(node, gpus=[{"uuid": "G", "memory_used_bytes": -1}]), 400, "malformed"),
    "not a number": (lambda node: edited(node, taken_at=float("nan")), 400, "malformed"),
    "from the future": (lambda node: edited(node, version=2), 400, "unsupported-version"),
    "a long report": (lambda node: signed(node, " " * (MAX_REPORT_BYTES + 1)), 413, "oversized"),
    "a long body": (lambda node: " " * 3 * MAX_REPORT_BYTES, 413, "oversized"),
    "wrong key": (lambda node: Envelope.seal(node.name, "guess", "{}").model_dump_json(), 401, "bad-signature"),
    "tampered": (lambda node: node.seal(node.report()).model_dump_json().replace("580", "590"), 401, "bad-signature"),
    "about another node": (
        lambda node: signed(node, node.report(node="other").model_dump_json()),
        401,
        "bad-signature",
    ),
    "not enrolled": (lambda node: Envelope.seal("stranger", node.key, "{}").model_dump_json(), 401, "unknown-node"),
}


@pytest.mark.parametrize(("make", "status", "reason"), BAD_REPORTS.values(), ids=BAD_REPORTS)
def test_a_bad_report_is_refused_and_counted_and_stops_nothing(rig, client, make, status, reason):
    node, _ = rig.node(), rig.node("other")
    assert client.post(REPORT_PATH, make(node), content_type="application/json").status_code == status
    assert heartbeats.read_counters(REFUSED_COUNTERS) == {reason: 1}
    assert not Node.objects.exclude(last_seen=None).exists()
    assert client.post(REPORT_PATH, edited(node), content_type="application/json").status_code == 200


def test_a_bad_report_does_not_cost_the_good_ones_in_its_batch(rig):
    node = rig.node()
    batch = [node.seal(node.report()), open_envelope(b"{"), node.seal(node.report())]
    assert len(ingest(batch, Transport.CELERY, rig.now)) == 1
    assert (Sample.objects.count(), node.row.transport) == (2, "celery")


def test_fields_from_a_newer_agent_and_text_that_a_database_would_refuse_are_no_obstacle(rig, client):
    node = rig.node()
    body = edited(node, novelty=1, gpus=[{"uuid": "GPU-0", "index": 0, "name": "a\0b" + "c" * 999}])
    assert client.post(REPORT_PATH, body, content_type="application/json").status_code == 200
    assert Gpu.objects.get().name.startswith("abc")


@pytest.mark.parametrize("packed", [False, True])
def test_a_duplicate_changes_nothing(rig, packed):
    node = rig.node()
    first = node.report(gpus=[gpu(temperature_celsius=40)], events=[XidEvent(id="x", at=1e9, xid=79)])
    node.send(first)
    if packed:
        store.pack(rig.now + timedelta(hours=1))
    stored, envelope = Node.objects.values().get(), node.seal(first)
    rig.now += timedelta(minutes=5)
    assert ingest([envelope, envelope], Transport.CELERY, rig.now) == []
    assert (Node.objects.values().get(), Event.objects.count(), temperatures(rig, node)) == (stored, 1, [40])


def test_a_replayed_report_of_an_earlier_run_does_not_bring_it_back(rig):
    node = rig.node()
    captured = node.seal(node.report(gpus=[gpu(temperature_celsius=40)]))
    ingest([captured], Transport.HTTP, rig.now)
    store.pack(rig.now + timedelta(hours=1))
    rig.now += timedelta(minutes=1)
    node.send(node.report(run_id="run-2", sequence=0, gpus=[gpu(temperature_celsius=50)]))
    ingest([captured], Transport.HTTP, rig.now)
    assert temperature(node) == 50


@pytest.mark.parametrize("run_id", ["run-1", "an-earlier-run"])
def test_a_late_report_fills_history_only(rig, run_id):
    node = rig.node()
    late = node.report(run_id=run_id, gpus=[gpu(temperature_celsius=40)])
    rig.now += timedelta(minutes=1)
    node.send(node.report(gpus=[gpu(temperature_celsius=50)]))
    node.send(late)
    assert (temperature(node), temperatures(rig, node), node.row.last_seen) == (50, [40, 50], rig.now)


@pytest.mark.parametrize("hours", [-5, 5])
def test_a_node_whose_clock_is_wrong_is_live_and_charted_at_the_right_time(rig, hours):
    node = rig.node()
    node.send()
    rig.now += timedelta(seconds=10)
    wrong = rig.now.timestamp() + 3600 * hours
    node.send(node.report(run_id="rebooted", taken_at=wrong, gpus=[gpu(temperature_celsius=50)]), sent_at=wrong)
    assert abs(node.row.last_seen - rig.now) < timedelta(seconds=1)
    assert temperatures(rig, node) == [50]


def test_time_in_a_queue_is_not_taken_for_a_wrong_clock(rig):
    node, taken_at = rig.node(), rig.now
    ingest([node.seal(node.report())], Transport.CELERY, rig.now + timedelta(hours=1), queued_seconds=float("inf"))
    assert node.row.last_seen == taken_at


def test_an_unchanged_inventory_is_not_written_again(
    rig, django_assert_max_num_queries, django_capture_on_commit_callbacks
):
    node = rig.node()
    node.gpus = [gpu(f"GPU-{index}") for index in range(8)]
    node.launch()
    with django_capture_on_commit_callbacks(execute=True):
        node.send()
    with django_assert_max_num_queries(6):
        node.send()


def test_a_gpu_stays_with_the_live_node_that_had_it_first_and_moves_when_that_falls_silent(rig):
    owner, claimant = rig.node("owner"), rig.node("claimant")
    owner.gpus = claimant.gpus = [gpu()]
    owner.send(), claimant.send()
    assert (Gpu.objects.get().node.name, claimant.row.contested_gpus) == ("owner", {"GPU-0": "owner"})
    rig.now += timedelta(minutes=5)
    claimant.send()
    assert (Gpu.objects.get().node.name, claimant.row.contested_gpus) == ("claimant", {})


def test_a_missing_gpu_stays_until_it_is_replaced_or_forgotten(rig):
    node = rig.node()
    node.send(node.report(gpus=[gpu("GPU-0", pci_bus_id="18"), gpu("GPU-1", pci_bus_id="19")]))
    node.gpus = [gpu("GPU-new0", pci_bus_id="18"), gpu("GPU-1", status="missing", index=None)]
    node.send()
    assert {card.uuid: bool(card.reading) for card in Gpu.objects.all()} == {"GPU-new0": True, "GPU-1": False}
    assert forget_missing_gpus(node.row) == 1
    node.launch()
    node.send()
    assert [card.uuid for card in Gpu.objects.all()] == ["GPU-new0"]
