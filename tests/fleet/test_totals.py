"""The fleet's chart, from reports that come by ingest."""

import csv
from datetime import timedelta

import pytest
from django.utils import timezone

from fleet.totals import fleet_history
from gpulse.common.sizes import MIB
from gpulse.core.models import Role
from gpulse.core.timeseries import packing, store
from gpulse.protocol import report as schema
from tests.support.rig import gpu

WINDOW = timedelta(minutes=10)


@pytest.fixture
def rig(rig):
    rig.now -= timedelta(hours=2, seconds=rig.now.timestamp() % 600 - 1)
    rig.start = rig.now - WINDOW
    return rig


def node_with(rig, name, *cards):
    node = rig.node(name, memory_total_bytes=2**40)
    node.gpus = [gpu(f"GPU-{name}-{index}", total_mib=1000, **fields) for index, fields in enumerate(cards)]
    return node


def chart(rig):
    return {line.metric: line.values for line in fleet_history(rig.start, rig.now + WINDOW).lines}


def test_totals_add_up_each_nodes_means_and_what_is_unknown_is_not_zero(rig):
    big = node_with(rig, "a", {"utilization_percent": 90, "memory_used_bytes": 600 * MIB}, {"power_watts": 300})
    small = node_with(rig, "b", {"utilization_percent": None})
    small.gpus.append(schema.Gpu(uuid="GPU-b-1", index=1, status="lost"))
    for node in (big, big, big, small):
        node.send()
    rig.now += 2 * WINDOW
    small.send()
    store.pack(rig.now + WINDOW)
    assert chart(rig) == {
        "gpus_reporting": [3, None, 1],
        "memory_used_bytes": [600 * MIB, None, 0],
        "memory_total_bytes": [3000 * MIB, None, 1000 * MIB],
        "utilization_percent": [45, None, None],
        "power_watts": [300, None, None],
    }


@pytest.mark.parametrize(("hours", "shown"), [(0, "1h"), (3, "6h"), (50, "7d")])
def test_the_page_opens_on_the_shortest_range_that_holds_the_history(rig, as_role, hours, shown):
    if hours:
        rig.now = timezone.now() - timedelta(hours=hours)
        node_with(rig, "a", {}).send()
        store.pack(rig.now + WINDOW)
    assert f'fleet/history?range={shown}"' in as_role(Role.VIEWER).get("/history").text


def test_late_reports_correct_the_totals_and_replayed_ones_change_nothing(rig):
    first, second = node_with(rig, "a", {"power_watts": 100}), node_with(rig, "b", {"power_watts": 50})
    on_time = first.report()
    first.send(on_time)
    first.gpus = [gpu("GPU-a-0", power_watts=300)]
    late = [(first, first.report()), (second, second.report())]
    rig.now += WINDOW
    store.pack(rig.now)
    assert chart(rig)["power_watts"] == [100]
    for _ in range(2):
        for node, report in [(first, on_time), *late]:
            node.send(report)
        store.pack(rig.now)
        assert (chart(rig)["power_watts"], chart(rig)["gpus_reporting"]) == ([250], [2])


def test_ten_minutes_are_not_shown_until_every_node_is_packed(rig, monkeypatch):
    monkeypatch.setattr(packing, "SERIES_PER_BATCH", 1)
    nodes = [node_with(rig, name, {}) for name in "ab"]
    for shown in ([], [2]):
        for node in nodes:
            node.send()
        rig.now += WINDOW
        next(packing.steps(store.to_ms(rig.now)))
        assert chart(rig)["gpus_reporting"] == shown
        store.pack(rig.now)
    assert chart(rig)["gpus_reporting"] == [2, 2]


def test_ten_minutes_are_shown_even_if_packing_died_after_its_last_batch(rig):
    node_with(rig, "a", {}).send()
    next(packing.steps(store.to_ms(rig.now + WINDOW)))
    store.pack(rig.now + WINDOW)
    assert chart(rig)["gpus_reporting"] == [1]


def test_the_route_the_file_and_the_page_cost_the_same_for_any_fleet(rig, as_role, django_assert_num_queries):
    viewer = as_role(Role.VIEWER)
    assert [line["values"] for line in viewer.get("/api/v1/fleet/history?range=30d").json()["lines"]] == [[]] * 5
    for name in "abc":
        node_with(rig, name, {"power_watts": 10}).send()
    store.pack(rig.now + WINDOW)
    with django_assert_num_queries(3):
        (line,) = viewer.get("/api/v1/fleet/history?range=30d&metric=power_watts").json()["lines"]
    assert (line["subject"], line["values"]) == ("fleet", [30])
    (row,) = csv.DictReader(viewer.get("/api/v1/history.csv?fleet=true&range=30d").text.splitlines())
    assert (float(row["gpus_reporting"]), float(row["power_watts"])) == (3, 30)
    assert viewer.get("/api/v1/history.csv?fleet=true&node=a").status_code == 400
    for query, asked in (("", "6h"), ("?range=30d", "30d"), ("?range=soon", "6h")):
        assert f'data-history="/api/v1/fleet/history?range={asked}"' in viewer.get(f"/history{query}").text
