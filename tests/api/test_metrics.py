import gzip
import subprocess
from datetime import timedelta

import pytest
import redis
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from gpulse.capacity.cost.gpu_time import record_holdings
from gpulse.capacity.figures.jobs import store_history_figures, store_traffic_figures
from gpulse.capacity.tasks import precompute_steps
from gpulse.core import heartbeats
from gpulse.core.models import Block, Role, Sample
from gpulse.protocol.envelope import REPORT_PATH, REPORT_QUEUE
from gpulse.simulator.batching.traces import Workload
from tests.capacity.fleets import node_with, serve
from tests.support.replay import Replay
from tests.support.services import redis_server, require_program


def scrape(client):
    families = text_string_to_metric_families(client.get("/metrics").content.decode())
    return {
        (sample.name.removeprefix("gpulse_"), *sample.labels.values()): sample.value
        for f in families
        for sample in f.samples
    }


def store_figures():
    for job in (record_holdings, store_history_figures, store_traffic_figures):
        job()


def test_promtool_accepts_a_populated_fleet(admin):
    store_figures()
    page = admin.get("/metrics").content
    assert gzip.decompress(admin.get("/metrics", headers={"Accept-Encoding": "gzip"}).content) == page
    command = [require_program("promtool", package="prometheus"), "check", "metrics"]
    result = subprocess.run(command, input=page, capture_output=True)

    assert (result.returncode, result.stdout + result.stderr) == (0, b"")
    assert b'gpulse_gpu_temperature_celsius{gpu="GPU-1",node="gpu-1"} 60' in page


def test_our_own_health_is_there_even_while_redis_is_away(admin, rig, settings):
    admin.post(REPORT_PATH, b"nonsense", "application/json")
    rig.now += timedelta(seconds=45)
    with redis_server() as url, redis.Redis.from_url(url) as broker:
        settings.REDIS_URL = url
        broker.lpush(REPORT_QUEUE, "a", "b", "c")
        figures = scrape(admin)
    assert (figures["report_queue_depth",], figures["redis_up",]) == (3, 1)

    figures = scrape(admin)
    assert (figures.get(("report_queue_depth",)), figures["redis_up",]) == (None, 0)
    assert (figures["ingest_lag_seconds", "http"], figures["reports_refused_total", "malformed"]) == (45, 1)
    assert figures["delivery_backlog",] == figures["notifications_unsent", "ops"] > 0
    assert figures["delivery_backlog_age_seconds",] >= 45


@pytest.fixture
def viewer(rig, as_role, monkeypatch):
    monkeypatch.setattr(timezone, "now", lambda: rig.now)
    rig.after_step.append(lambda: heartbeats.beat(heartbeats.EVALUATION, rig.now))
    return as_role(Role.VIEWER)


def test_a_shared_gpu_and_awkward_labels_give_no_duplicate_series(rig, viewer):
    node, name = node_with(rig, 1), 'a"} 1 \\n é'
    node.labels = {"rack": 'x\\"\ny', "team": "node's", "job": "j"}
    serve(rig, node, [0], name, gib=30, labels={"a.b": "1", "A-b": "2", "a_b": "3", "a_b_conflict1": "4", "team": "x"})
    serve(rig, node, [0], "code", gib=30, labels={"team": "y", "日本": "{,}", "empty": ""})
    rig.run(20)
    store_figures()
    samples = [
        sample for family in text_string_to_metric_families(viewer.get("/metrics").text) for sample in family.samples
    ]

    assert len({(sample.name, frozenset(sample.labels.items())) for sample in samples}) == len(samples)
    assert not {"job", "instance", "namespace", "pod", "service", "container"} & {n for s in samples for n in s.labels}
    assert [sample.labels for sample in samples if sample.name == "gpulse_gpu_info"] == [
        {"UUID": "GPU-gpu-1-0", "gpu": "GPU-gpu-1-0", "node": "gpu-1", "gpu_type": "NVIDIA H100 80GB HBM3"}
        | {"endpoint_name": f"{name} + code", "replica": "http://gpu-1:8000 + http://gpu-1:8001"}
        | {"label_rack": 'x\\"\ny', "label_team": "x + y", "label_job": "j", "label___": "{,}"}
        | {"label_a_b": "3", "label_a_b_conflict1": "4", "label_a_b_conflict2": "2", "label_a_b_conflict3": "1"}
    ]
    assert {sample.labels["endpoint_name"] for sample in samples if sample.name == "gpulse_gpu_replica_info"} == {
        name,
        "code",
    }


def test_a_scrape_reads_no_history_and_leaves_out_figures_that_no_longer_hold(rig, viewer):
    def names():
        return {key[0] for key in scrape(viewer)}

    stored = {"gpu_use", "slo_burn_rate", "slo_budget_left_ratio", "endpoint_served_ttft_seconds"}
    stored.add("endpoint_replicas_needed")
    Replay(rig, workload=Workload(1), agent=True, probe="passive", objectives={"ttft": "500ms"})
    rig.run(90, 30)
    assert not stored & names()
    store_figures()
    list(precompute_steps(rig.now))
    with CaptureQueriesContext(connection) as queries:
        assert stored <= names()
    assert not [query for query in queries for model in (Sample, Block) if model._meta.db_table in query["sql"]]

    rig.endpoint(url="http://chat-1:8000", node="chat-1", objectives={"ttft": "1ms"}, probe="passive")
    assert stored - names() == {"slo_burn_rate", "slo_budget_left_ratio"}
    store_figures()
    assert scrape(viewer)["slo_burn_rate", "chat", "ttft", "5m"] > 10
    rig.now += timedelta(minutes=12)
    rig.run(10)
    assert not stored & names()
