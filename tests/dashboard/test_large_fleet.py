"""What keeps a page's cost apart from the fleet's size."""

import json
from dataclasses import asdict
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from endpoints.snapshot_loader import load_snapshot
from fleet import report_summary
from fleet.models import Node
from gpulse.capacity.right_sizing.fleet import recent_sizings
from gpulse.core.models import Role
from gpulse.dashboard import health
from gpulse.dashboard.forms.name_select import NameSelect
from gpulse.dashboard.live.rendering import PageTopic, render_pages
from gpulse.dashboard.presenter import Presenter
from gpulse.dashboard.search import find
from gpulse.dashboard.templatetags.figures import gpu_range
from gpulse.protocol import report as schema
from tests.support.rig import gpu, process

LIVE_PAGES = ("/", "/?wall=1", "/?colour=memory&label=zone=eu", "/nodes", "/endpoints?sort=kv", "/incidents")
LIVE_PAGES += ("/nodes/gpu-0", "/endpoints/chat-0")
OTHER_PAGES = ("/search?q=gpu", "/metrics", "/api/v1/status", "/api/v1/overview", "/api/v1/uptime")


def grow(rig, numbers):
    """Each node serves an endpoint, runs a server that nobody watches, and has lost a card."""
    for number in numbers:
        node = rig.node(f"gpu-{number}")
        held = [process(30, node.launch(0.4)), process(30, node.launch(0.4, port=8001), pid=102)]
        node.gpus = [gpu(f"GPU-{number}-0", held), schema.Gpu(uuid=f"GPU-{number}-1", index=1, status="lost")]
        node.labels = {"zone": "eu"}
        rig.endpoint(f"chat-{number}", f"gpu-{number}:8000")
    rig.run(20, step=10)


def forget_parsed_reports():
    Node.objects.update(enrolled_from="")


@pytest.fixture
def fleet(rig):
    rig.configure(pending=timedelta(0))
    grow(rig, range(3))
    return rig


def test_no_page_and_no_round_of_updates_makes_more_queries_in_a_larger_fleet(fleet, as_role):
    viewer, incident = as_role(Role.VIEWER), fleet.open("gpu-lost")[-1]
    viewer.get("/api/v1/me")  # a token's first use is written down
    live_pages = (*LIVE_PAGES, f"/incidents/{incident.pk}")

    def queries_of(work, *arguments):
        load_snapshot(fleet.now)
        forget_parsed_reports()
        recent_sizings.clear()
        with CaptureQueriesContext(connection) as queries:
            work(*arguments)
        return len(queries)

    def get(page):
        assert viewer.get(page).status_code == 200

    def update():
        assert len(render_pages([PageTopic(page, ()) for page in live_pages], Presenter(fleet.now))) == len(live_pages)

    def counts():
        return {"updates": queries_of(update)} | {page: queries_of(get, page) for page in (*live_pages, *OTHER_PAGES)}

    small = counts()
    grow(fleet, range(3, 9))
    assert len(fleet.open("gpu-lost")) == 9
    assert counts() == small


@pytest.mark.parametrize("page", ["/nodes/gpu-1", "/endpoints/chat-1", "/search?q=gpu-1-0"])
def test_a_page_about_one_node_parses_no_other_nodes_report(fleet, as_role, page):
    forget_parsed_reports()
    assert "GPU-1-0" in as_role(Role.VIEWER).get(page).text
    assert [node.name for node in load_snapshot(fleet.now).nodes if "report" in vars(node)] == ["gpu-1"]


def test_a_node_is_judged_again_only_when_it_or_its_incidents_change(fleet, monkeypatch):
    def judged():
        names = []
        monkeypatch.setattr(
            health, "report_summary_of", lambda node: names.append(node.name) or report_summary.report_summary_of(node)
        )
        return names, {node.name: node.reason for node in Presenter(fleet.now).health.nodes({})}

    judged()
    assert judged()[0] == []
    fleet.nodes[1].send()
    assert judged()[0] == ["gpu-1"]
    [incident] = [opened for opened in fleet.open("gpu-lost") if opened.node == "gpu-2"]
    incident.summary = "worded anew"
    incident.save()
    names, reasons = judged()
    assert (names, reasons["gpu-2"]) == (["gpu-2"], "worded anew")
    fleet.now += timedelta(hours=1)
    assert {node.marks for node in Presenter(fleet.now).health.nodes({})} == {"uu"}


def test_a_glance_reads_what_the_whole_report_does():
    figures = {"temperature_celsius": 61.5, "power_watts": 400, "memory_free_bytes": 5}
    gpus = [asdict(gpu("GPU-0", [process(3)], **figures)), {"uuid": "GPU-1"}]
    least = {"node": "n", "run_id": "r", "sequence": 1, "taken_at": 1, "interval_seconds": 10, "driver": {}}
    most = {"gpus": gpus, "labels": {"a\0": "b" * 300}, "simulated": True, "paused_until": 5}

    def agree(part, whole):
        if isinstance(part, list):
            return len(part) == len(whole) and all(map(agree, part, whole))
        names = getattr(part, "__dataclass_fields__", None)
        return all(agree(getattr(part, name), getattr(whole, name)) for name in names) if names else part == whole

    for fields in (least, least | most | {"driver": {"version": "580.65.06"}}):
        node, text = Node(), json.dumps(fields)
        node.set_report(schema.Report.model_validate_json(text), text)
        assert agree(report_summary.report_summary_of(node), node.report)


@pytest.mark.parametrize("user", ['a"b', "Straße", "a\\b", "ada lovelace", "a=b"])
def test_a_search_finds_a_name_however_json_writes_it(rig, user):
    node = rig.node()
    node.gpus = [gpu("GPU-0", [process(1, user=user)])]
    node.send()
    assert [thing.name for thing in find(load_snapshot(rig.now), user.upper())] == [user]


def test_a_list_shows_only_the_first_few_that_an_incident_explains(fleet, as_role, monkeypatch):
    cause, *others = fleet.open("gpu-lost")
    for incident in others:
        incident.parent = cause
        incident.save()
    monkeypatch.setattr("gpulse.dashboard.incident_groups._MAX_CHILDREN", 1)
    page = as_role(Role.VIEWER).get("/incidents").text
    assert [f'href="/incidents/{incident.pk}"' in page for incident in others].count(True) == 1
    assert "It inhibits 2 more" in page and "See them all" in page


@pytest.mark.parametrize(("page", "name"), [("/node-keys", "gpu"), ("/benchmarks/new", "chat")])
def test_a_long_list_is_paginated_and_filtered_by_name(fleet, as_role, monkeypatch, page, name):
    monkeypatch.setattr("gpulse.dashboard.name_filter.PAGE_SIZE", 2)
    admin = as_role(Role.ADMIN)

    def listed(query):
        text = admin.get(page + query).text
        return [number for number in range(3) if f's/{name}-{number}"' in text]

    assert [listed(""), listed("?page=2"), listed(f"?name={name.upper()}-1")] == [[0, 1], [2], [1]]
    assert "No name contains “nothing”" in admin.get(f"{page}?name=nothing").text


def test_too_many_names_for_a_drop_down_list_are_suggested_in_a_text_box(monkeypatch):
    select = NameSelect(choices=[("", "none"), ("gpu-1", "gpu-1"), ('a"b', 'a"b')])
    assert select.render("node", "gpu-1").startswith("<select")
    monkeypatch.setattr("gpulse.dashboard.forms.name_select.MAX_OPTIONS", 1)
    box, suggestions = select.render("node", "gpu-1").split("<datalist ")
    assert 'name="node" value="gpu-1" list="node-names"' in box
    assert suggestions == 'id="node-names"><option value="gpu-1"><option value="a&quot;b"></datalist>'


def test_a_replicas_gpus_are_written_as_a_range():
    lists = ["n GPU 4, GPU 5, GPU 6", "GPU 0, GPU 2, GPU 3", "GPU 0, GPU 1", "GPU 0", "GPU 0, GPU 1 MIG 2"]
    assert list(map(gpu_range, lists)) == ["n GPUs 4 to 6", "GPUs 0, 2, 3", "GPUs 0, 1", *lists[3:]]
