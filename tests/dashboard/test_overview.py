import re
from datetime import timedelta

import pytest
from django.utils import timezone

from endpoints.snapshot_loader import load_snapshot
from gpulse.alerts.models import Incident
from gpulse.core.api.label_filter import parse_label_filter
from gpulse.core.models import Role
from gpulse.dashboard import gpu_grid
from gpulse.dashboard.live.rendering import PageTopic, render_pages
from gpulse.dashboard.presenter import Presenter
from gpulse.dashboard.search import find
from gpulse.dashboard.views import lists, overview
from gpulse.protocol import report as schema
from tests.support.rig import gpu, process


@pytest.fixture
def viewer(as_role):
    return as_role(Role.VIEWER)


@pytest.fixture
def fleet(rig):
    """gpu-2 is well and serves chat, gpu-10 has lost a card, and gpu-3 has never reported."""
    well, broken, _ = rig.node("gpu-2"), rig.node("gpu-10"), rig.node("gpu-3")
    held = process(70, well.launch(), user="ada", container_id="c0ffee" * 8, slurm_job="4711")
    given = schema.Allocation(scheduler="kubernetes", holder="inference/chat-0")
    well.gpus = [gpu("GPU-abcdef-0", [held], temperature_celsius=80, allocations=[given])]
    broken.gpus = [gpu("GPU-0", temperature_celsius=30), schema.Gpu(uuid="GPU-5", index=5, status="lost")]
    rig.endpoint("chat", "gpu-2:8000", labels={"team": "search"})
    rig.endpoint("code", "elsewhere:8000").close_port()
    rig.is_ingest_up = False
    well.send(well.report(labels={"zone": "eu-1"}))
    broken.send()
    rig.run(5)
    return rig


def listed(page, kind):
    return re.findall(f'data-{kind}="([^"]*)"', page if isinstance(page, str) else page.text)


def test_an_empty_server_lists_the_first_steps_until_a_lone_gpu_shows_its_readings(rig, viewer):
    empty = viewer.get("/").text
    assert ("Nothing is watched yet" in empty, "No open incidents" in empty, "/add-node" in empty) == (
        True,
        False,
        False,
    )
    node = rig.node("desk")
    node.gpus = [gpu("GPU-0", power_watts=310, power_limit_watts=450)]
    node.send()
    page = viewer.get("/").text
    assert "Nothing is watched yet" not in page
    assert "<dt>Power</dt><dd>310 W <small>of 450 W</small>" in page
    assert 'id="GPU-0" open>' in viewer.get("/nodes/desk").text


def test_labels_are_read_from_one_line():
    assert parse_label_filter(" team = a,b , zone=eu-*,") == {"team": "a,b", "zone": "eu-*"}
    assert (parse_label_filter("team"), parse_label_filter("")) == ({"team": "*"}, {})


def test_filters_and_sorting_come_from_the_address_and_unknown_sorts_last(fleet, viewer, monkeypatch):
    nodes = {
        "": ["gpu-10", "gpu-3", "gpu-2"],
        "sort=name": ["gpu-2", "gpu-3", "gpu-10"],
        "sort=temperature": ["gpu-10", "gpu-2", "gpu-3"],
        "sort=temperature&order=desc": ["gpu-2", "gpu-10", "gpu-3"],
        "state=attention": ["gpu-10", "gpu-3"],
        "label=team=search": ["gpu-2"],
    }
    assert {query: listed(viewer.get(f"/nodes?{query}"), "node") for query in nodes} == nodes
    endpoints = {"": ["code", "chat"], "state=down": ["code"], "label=zone=eu-*": ["chat"], "label=no": []}
    assert {query: listed(viewer.get(f"/endpoints?{query}"), "endpoint") for query in endpoints} == endpoints
    [page] = render_pages([PageTopic("/?label=team%3Dsearch", ())], Presenter(timezone.now())).values()
    assert (listed(page.html, "endpoint"), listed(page.html, "gpu")) == (["chat"], ["GPU-abcdef-0"])
    health = viewer.get("/api/v1/overview?state=critical").json()["items"]
    assert [(item["name"], item["gpus"]) for item in health] == [
        ("code", None),
        ("gpu-10", {"GPU-0": "ok", "GPU-5": "critical"}),
    ]

    monkeypatch.setattr(lists, "PAGE_SIZE", 1)
    monkeypatch.setattr(overview, "MAX_ENDPOINTS", 1)
    assert listed(viewer.get("/nodes?sort=name&page=2"), "node") == ["gpu-3"]
    bounded = viewer.get("/")
    assert (listed(bounded, "endpoint"), "See all 2" in bounded.text) == (["code"], True)


def test_a_mistake_in_the_address_is_named_and_the_rest_still_holds(fleet, viewer):
    page = viewer.get("/nodes?sort=nan&label=zone&page=9e99")
    assert (listed(page, "node"), "sort must be" in page.text) == (["gpu-2"], True)
    for path in ("/", "/endpoints", "/incidents"):
        assert "label must be" in viewer.get(f"{path}?label=%07&state=x&range=9y&wall=2").text
    assert viewer.get("/search?q=%07").status_code == 400
    assert viewer.get("/api/v1/overview?label==x").status_code == 422


def test_incidents_are_filtered_by_label_and_the_overview_says_what_it_hides(rig, viewer):
    for team in ("search", "ads"):
        times = {"began_at": rig.now, "opened_at": rig.now}
        Incident.objects.create(subject=team, summary=f"of {team}", severity="warning", labels={"team": team}, **times)
    for path in ("/incidents", "/"):
        text = viewer.get(f"{path}?label=team=se*").text
        assert ("of search" in text, "of ads" in text) == (True, False)
    assert "The filter hides 1 open incident" in text


def test_a_large_grid_is_a_line_a_node_and_a_silent_node_has_no_figures(fleet, viewer, monkeypatch):
    def lines(colour, later=timedelta(0)):
        presenter = Presenter(fleet.now + later)
        return gpu_grid.GpuGrid(presenter, presenter.health.nodes({}), colour).lines.split("|")

    assert lines("health") == ["gpu-2 o o", "gpu-3 u", "gpu-10 c oc  0,5"]
    assert lines("temperature") == ["gpu-2 o 3 80", "gpu-3 u", "gpu-10 c 0u 30, 0,5"]
    assert lines("memory", timedelta(hours=1))[0] == "gpu-2 u u"
    monkeypatch.setattr(gpu_grid, "MAX_TILES", 2)
    page = viewer.get("/")
    assert (listed(page, "gpu"), "gpu-2 o o|" in page.text) == ([], True)


def test_a_paused_node_is_unknown_and_not_broken(rig):
    node = rig.node()
    node.send(
        node.report(gpus=[schema.Gpu(uuid="GPU-0", index=0, status="paused")], paused_until=rig.now.timestamp() + 60)
    )
    [health] = Presenter(rig.now).health.nodes({})
    assert (health.level, health.reason, health.gpus[0].level) == ("unknown", "its agent is paused", "unknown")


def test_search_finds_each_kind_of_thing(fleet, viewer):
    picture = load_snapshot(fleet.now)
    wanted = {
        "GPU-10": ("node", "gpu-10"),
        "abcd": ("gpu", "gpu-2 GPU 0"),
        "gpu-ABCDEF": ("gpu", "gpu-2 GPU 0"),
        "chat": ("endpoint", "chat"),
        "org/mod": ("model", "org/model"),
        "ada": ("user", "ada"),
        "chat-0": ("pod", "inference/chat-0"),
        "c0ffee" * 8: ("container", "c0ffee" * 2),
        "4711": ("job", "4711"),
    }
    assert {text: ((best := find(picture, text)[0]).kind, best.name) for text in wanted} == wanted
    assert find(picture, "bcdef") == find(picture, " ") == []
    assert viewer.get("/api/v1/search?q=ada&kind=user").json()["items"][0]["url"] == "/nodes/gpu-2#GPU-abcdef-0"
    assert 'href="/endpoints/chat"' in viewer.get("/search?q=team=search").text
    assert "<b>x" not in viewer.get("/search?q=<b>x").text


def test_a_mark_of_the_strip_says_when_it_was_and_what_failed(fleet, viewer):
    fleet.servers["http://gpu-2:8000"].probe_outcome = "failed"
    fleet.run(40)
    marks = re.findall(r'<i class="(\w+)" title="[\d-]+ [\d:]+ UTC: ([^"]*)"', viewer.get("/endpoints").text)
    assert {("answered", "passed, TTFT 50 ms"), ("failed", "the request failed")} <= set(marks)
