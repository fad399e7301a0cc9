import csv

import pytest
from django.utils import timezone

from fleet.exporter_reports import reading_of
from gpulse.alerts.models import Incident
from gpulse.clients.exporters.scrape import read_page
from gpulse.common.sizes import GIB
from gpulse.core.models import Role
from gpulse.core.timeseries import store
from gpulse.protocol import report as schema
from tests.capacity.fleets import classified, node_with, put, report_with, serve, uses
from tests.support import exporter
from tests.support.kubernetes import FakeCluster
from tests.support.rig import process


@pytest.fixture
def viewer(as_role, rig, monkeypatch):
    monkeypatch.setattr(timezone, "now", lambda: rig.now)
    return as_role(Role.VIEWER)


def test_an_engine_is_idle_by_its_tokens_whatever_its_memory_and_utilization_and_our_probes(rig):
    node = node_with(rig, 5)
    busy, quiet = serve(rig, node, [0], "busy", gib=2, rate=50), serve(rig, node, [1], "quiet", probe_interval="10s")
    serve(rig, node, [2], "mute").has_metrics = False
    put(node, 1, utilization_percent=90)
    put(node, 3, process(70, node.launch(port=9000)))
    rig.run(50, 10)
    assert quiet.tokens > 0
    assert uses(rig) == ["serving", "idle", "unknown", "unknown", "free"]
    assert classified(rig)[1].reason == "quiet has served no tokens for 30 s."
    assert "monitored for only" in classified(rig, 600)[1].reason

    busy.tokens_per_second = 0
    rig.run(40, 10)
    store.pack(rig.now.replace(year=rig.now.year + 1))
    assert (uses(rig)[0], uses(rig, 60)[0]) == ("idle", "serving")


def test_other_programs_a_desktop_and_two_tenants_each_get_an_honest_class(rig):
    node = node_with(rig, 7)
    put(node, 0, process(30, name="python train.py", user="ana"), utilization_percent=95)
    put(node, 1, process(5, name="python jupyter-lab"))
    put(node, 2, process(0.4, name="Xorg"), process(0.2, name="firefox", pid=5), utilization_percent=8)
    put(node, 3, process(40, orphaned=True))
    serve(rig, node, [4], "busy", gib=30, rate=50), serve(rig, node, [4], "quiet", gib=30)
    put(node, 5, processes=None, memory_used_bytes=20 * GIB)
    put(node, 6, process(9, name="ollama runner"))
    rig.run(40, 10)
    assert uses(rig) == ["other-work", "idle", "free", "idle", "serving", "unknown", "unknown"]
    assert [(holder.name, holder.use) for holder in classified(rig)[4].holders] == [
        ("busy", "serving"),
        ("quiet", "idle"),
    ]

    node.is_reporting = False
    rig.run(40, 40)
    assert uses(rig) == ["unknown"] * 7


def test_unhealthy_is_by_readings_and_hardware_incidents_but_not_by_an_applications_xid(rig):
    node = node_with(rig, 5)
    put(node, 0, status="lost"), put(node, 1, remap_failed=True)
    at = rig.now.timestamp()
    node.events = [
        schema.XidEvent(id=f"x{xid}", at=at, xid=xid, gpu_uuid=node.gpus[n].uuid) for n, xid in ((2, 48), (3, 31))
    ]
    rig.run(20, 10)
    assert Incident.objects.filter(rule="xid", cause="application-fault", resolved_at=None).exists()
    assert uses(rig) == ["unhealthy", "unhealthy", "unhealthy", "free", "free"]


def test_an_allocated_gpu_is_not_free_and_an_unreadable_scheduler_promises_none(rig):
    read, unread = node_with(rig, 2), node_with(rig, 1, "gpu-2")
    put(read, 0, allocations=[schema.Allocation(scheduler="slurm", holder="12", user="ana")])
    report_with(read, schedulers=[schema.Scheduler(name="slurm")])
    report_with(unread, schedulers=[schema.Scheduler(name="kubernetes", doubt="a kubelet runs here")])
    rig.run(10, 10)
    assert [(gpu.use, gpu.reason) for gpu in classified(rig)] == [
        ("idle", "Slurm job 12 has it allocated, with nothing on it."),
        ("free", "It is empty, and Slurm has not allocated it."),
        ("unknown", "Nothing is seen on it, but it may be allocated: a kubelet runs here."),
    ]


def test_a_watched_pod_holds_as_many_empty_gpus_as_it_asked_for(rig, cleanup):
    cluster = cleanup(FakeCluster(rig))
    cluster.pod(resources={"limits": {"nvidia.com/gpu": "2"}})
    rig.endpoint(url=None, kubernetes=cluster.settings)
    node_with(rig, 3), node_with(rig, 1, "elsewhere")
    rig.run(10, 10)
    assert uses(rig) == ["free", "idle", "idle", "unknown"]
    assert classified(rig)[1].holders[0].endpoint == "chat"


def test_an_exporters_pod_and_job_labels_are_allocations_of_gpus_and_of_slices(rig):
    empty = {"FB_FREE": 40000, "FB_USED": 0, "FB_RESERVED": 0}
    page = exporter.page(
        exporter.series(0, empty, pod="lab-0", namespace="research"),
        exporter.series(1, empty, hpc_job="77"),
        exporter.series(2, empty, pod=""),
        exporter.series(3, empty, GPU_I_ID=1, pod="small"),
        exporter.series(3, empty, GPU_I_ID=2),
    )
    rig.node().gpus = [reading_of(gpu) for gpu in read_page(page).gpus]
    rig.run(10, 10)
    assert [[slot.allocated_to for slot in gpu.slots] for gpu in classified(rig)] == [
        ["Kubernetes pod research/lab-0"],
        ["Slurm job 77"],
        [None],
        ["Kubernetes pod small", None],
    ]
    assert (uses(rig), classified(rig)[3].reason[:29]) == (
        ["idle", "idle", "free", "idle"],
        "1 of its 2 MIG slices is free",
    )


def test_a_gpu_is_not_free_between_two_launches_of_an_engine_that_crashed(rig):
    node = node_with(rig, 1)
    serve(rig, node, [0])
    rig.run(20, 10)
    node.end(node.engines[0])
    put(node, 0, processes=[], memory_used_bytes=0)
    rig.run(10, 10)
    assert (uses(rig), "may restart" in classified(rig)[0].reason) == (["idle"], True)


def test_every_grouping_adds_up_in_the_api_the_csv_and_the_page(rig, viewer, django_assert_max_num_queries):
    first, second = node_with(rig, 3), node_with(rig, 2, "gpu-2", name="NVIDIA L40S", total_mib=46068)
    report_with(first, labels={"team": "platform"})
    serve(rig, first, [0], "a", rate=9, labels={"team": "=<b>search"}), serve(rig, second, [0], "b", rate=9)
    rig.run(20, 10)
    with django_assert_max_num_queries(12):
        found = viewer.get("/api/v1/supply", {"by": "team"}).json()
    assert {group["name"]: group["gpus"] for group in found["groups"]} == {"(none)": 2, "platform": 2, "=<b>search": 1}
    assert found["total"]["memory_bytes"] == sum(found["total"]["memory_bytes_by_use"].values()) > 300 * GIB
    rows = list(csv.DictReader(viewer.get("/api/v1/supply.csv").text.splitlines()))
    assert [(row["type"], row["serving"], row["free"]) for row in rows] == [
        ("H100 80GB HBM3", "1", "2"),
        ("L40S", "1", "1"),
    ]
    assert viewer.get("/api/v1/supply/gpus", {"use": "free", "group": "L40S"}).json()["count"] == 1
    assert len(viewer.get("/api/v1/supply/gpus.csv").text.splitlines()) == 6
    assert "=&lt;b&gt;search" in viewer.get("/supply", {"by": "team"}).text
    for bad in ({"idle_after": "nan"}, {"idle_after": "0"}, {"by": "a\1"}, {"use": "busy"}):
        assert (viewer.get("/api/v1/supply/gpus", bad).status_code, viewer.get("/supply", bad).status_code) == (
            422,
            400,
        )
