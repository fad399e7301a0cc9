import re
from datetime import timedelta

import pytest
from django.utils import timezone
from django.utils.html import strip_tags

from endpoints.models import Endpoint, UptimeInterval
from endpoints.snapshot_loader import load_snapshot
from gpulse.alerts.models import Incident
from gpulse.capacity.cost.prices import GpuPrice, Prices
from gpulse.capacity.figures import trends
from gpulse.capacity.figures.trend_history import fill_from_history
from gpulse.capacity.figures.trend_job import record_if_due
from gpulse.capacity.figures.trends import EndpointPoint, GpuPoint, TrendPoint
from gpulse.core.models import Role
from gpulse.core.timeseries.store import to_ms
from gpulse.dashboard.templatetags.figures import UNKNOWN
from gpulse.dashboard.templatetags.sparkline import sparkline
from tests.support.engine_process import deploy
from tests.support.rig import gpu


@pytest.fixture
def figures(as_role):
    viewer = as_role(Role.VIEWER)

    def read(query=""):
        found = re.findall(r'data-figure="([^"]+)">(.*?)</div>', viewer.get(f"/{query}").text, re.DOTALL)
        return {name: " ".join(strip_tags(html).split()) for name, html in found}

    return read


def point_of(requests):
    return TrendPoint(endpoints={1: EndpointPoint(1, requests, None, None, None)}, gpus=None)


def test_a_sparkline_starts_from_zero_and_breaks_at_a_gap():
    svg = sparkline([2, 4, None, 1, float("nan")], "<load>")
    assert '<path d="M0,12 25,0h0M75,18h0"/>' in svg and 'aria-label="&lt;load&gt;"' in svg
    assert '<path d="M0,18 100,18h0"/>' in sparkline([1, 1], "flat", 4)
    assert sparkline([None, None], "unknown") == sparkline([1], "too short") == ""


def test_figures_follow_the_label_filter_or_say_that_they_are_the_fleets(rig, figures):
    rig.endpoint("chat", "a:8000", labels={"team": "search"})
    rig.endpoint("code", "b:8000")
    rig.endpoint("gone", "c:8000").close_port()
    rig.run(40, step=10)
    ids = dict(Endpoint.objects.values_list("name", "pk"))
    endpoints = {ids["chat"]: EndpointPoint(1, 2.5, 900, None, 80), ids["code"]: EndpointPoint(1, 4, 300, None, 35)}
    gpus = GpuPoint(in_use=3, idle=2, idle_unpriced=0, idle_per_hour=5.5, currency="USD")
    trends.save_point(TrendPoint(endpoints=endpoints, gpus=gpus), timezone.now())
    everything, search = figures(), figures("?label=team=search")
    assert everything["serving"] == "Endpoints serving 2 of 3 1 not serving"
    assert everything["tokens"].startswith("Tokens a second 1,200")
    assert everything["budget"] == "SLO budget left 35% 30 days, lowest: code"
    assert search["requests"].startswith("Requests a second 2.5 ")
    assert search["budget"] == "SLO budget left 80% 30 days, lowest: chat"
    assert search["idle-cost"] == "Idle cost, whole fleet $5.50 an hour 2 GPUs held but idle"


def test_an_unknown_figure_is_a_dash_with_the_way_to_get_it(rig, figures):
    rig.node().gpus = [gpu("GPU-0")]
    rig.endpoint("gone", "c:8000").close_port()
    rig.run(10, step=10)
    record_if_due(timezone.now())
    shown = figures()
    assert shown["requests"] == f"Requests a second {UNKNOWN} Needs an engine's metrics"
    assert shown["budget"] == f"SLO budget left {UNKNOWN} No objectives. Set one"
    assert shown["idle-cost"] == f"Idle cost {UNKNOWN} 0 idle. Set prices"
    Prices(rates=[GpuPrice(per_hour=2)]).store()
    record_if_due(rig.now + trends.STEP)
    assert trends.load_trends(rig.now + trends.STEP).of_gpus("idle_per_hour")[-1] == 0


def test_the_job_stores_the_current_rate_and_none_once_the_replica_is_down(rig):
    server = rig.endpoint("chat", "a:8000")
    server.running, server.tokens_per_second = 5, 500
    rig.run(180, step=10)
    server.tokens_per_second = 50
    rig.run(130, step=10)
    record_if_due(rig.now)
    [point] = trends.load_trends(rig.now).latest.endpoints.values()
    assert (point.serving, point.tokens) == (1, pytest.approx(50, rel=0.1))
    server.close_port()
    rig.run(40, step=10)
    record_if_due(rig.now)
    [point] = trends.load_trends(rig.now).latest.endpoints.values()
    assert (point.serving, point.tokens) == (0, None)


def test_steps_before_the_first_point_come_from_history(rig):
    server = rig.endpoint("chat", "a:8000")
    server.running, server.tokens_per_second = 5, 500
    rig.run(150, step=15)
    record_if_due(rig.now)
    fill_from_history(load_snapshot(rig.now).endpoints, rig.now)
    found, pk = trends.load_trends(rig.now), Endpoint.objects.get().pk
    assert found.of_endpoint("tokens", pk)[-4:] == [pytest.approx(500, rel=0.1)] * 4
    assert found.of_endpoint("serving", pk)[-2:] == [None, 1]


def test_endpoints_serving_come_from_history_for_the_time_in_which_all_were_observed(rig):
    rig.endpoint("chat", "a:8000")
    rig.endpoint("code", "b:8000")
    chat, code = Endpoint.objects.order_by("name")
    for endpoint, kind, start, end in ((chat, "up", -9, 0), (code, "down", -4, -2), (code, "up", -2, 0)):
        start_ms, end_ms = (to_ms(rig.now + steps * trends.STEP) for steps in (start, end))
        UptimeInterval.objects.create(endpoint=endpoint, kind=kind, start_ms=start_ms, end_ms=end_ms)
    fill_from_history(load_snapshot(rig.now).endpoints, rig.now)
    assert trends.load_trends(rig.now).of_endpoints("serving", frozenset({chat.pk, code.pk}))[:3] == [1, 1, 2]


def test_nodes_and_endpoints_that_are_heard_from_late_draw_no_rise(rig):
    for name in ("a", "b"):
        engine = deploy(rig, name, rig.node(name))
        rig.run(30, step=10)
        record_if_due(rig.now)
    engine.exit()
    rig.run(30, step=10)
    record_if_due(rig.now)
    found = trends.load_trends(rig.now)
    assert found.of_gpus("in_use") == [None, 2, 1]
    assert found.of_endpoints("serving", frozenset(Endpoint.objects.values_list("pk", flat=True))) == [None, 2, 1]


def test_a_fleet_that_grows_after_the_warm_up_draws_a_rise():
    gpus = (GpuPoint(in_use=n, known=n, idle=0, idle_unpriced=0, idle_per_hour=0, currency="USD") for n in (1, 2, 3, 4))
    points = [TrendPoint(endpoints={}, gpus=point, is_warming_up=point.known < 3) for point in gpus]
    assert trends.Trends(points).of_gpus("in_use") == [None, 2, 3, 4]


def test_an_idle_fleet_is_seldom_written_and_has_no_gap(rig):
    rig.endpoint("chat", "a:8000")
    rig.run(40, step=10)
    for _ in range(4):
        record_if_due(rig.now)
        rig.run(30, step=30)
    assert len(trends.stored_points(rig.now)) == 1
    assert (
        trends.load_trends(rig.now).of_endpoints("serving", frozenset(Endpoint.objects.values_list("pk", flat=True)))
        == [1] * 5
    )


def test_an_idle_fleet_has_a_gap_where_the_server_was_stopped(rig):
    trends.save_point(point_of(0), rig.now - 5 * trends.STEP)
    trends.save_point(point_of(0).model_copy(update={"is_warming_up": True}), rig.now)
    assert trends.load_trends(rig.now).of_endpoint("serving", 1) == [1, 1, 1, None, None, 1]


def test_a_trend_keeps_half_an_hour_and_shows_when_nothing_was_recorded(rig):
    for step in (*range(-100, -5), 0):
        trends.save_point(point_of(200 + step), rig.now + step * trends.STEP)
    values = trends.load_trends(rig.now).of_endpoint("requests", 1)
    assert (len(values), values[0], values[-6:]) == (60, 141, [194, 194, None, None, None, 200])
    assert trends.load_trends(rig.now + timedelta(minutes=2)).latest is None


def test_what_is_broken_now_ranks_above_a_past_event_and_what_is_over(rig, as_role):
    rig.endpoint("gone", "c:8000").close_port()
    rig.run(40, step=10)
    Incident.objects.all().delete()
    kinds = {
        "over": {"ended_at": rig.now},
        "event": {"happened_at": rig.now},
        "state": {},
        "outage": {"endpoint": "gone"},
    }
    for name in ("event", "outage", "over", "state"):
        times = {"began_at": rig.now, "opened_at": rig.now}
        Incident.objects.create(subject=name, summary=name, severity="critical", **times, **kinds[name])
    page = as_role(Role.VIEWER).get("/").text
    assert re.findall(r'href="/incidents/\d+" title="(\w+)"', page) == ["outage", "state", "event", "over"]
