from datetime import datetime, timedelta
from unittest import mock

import numpy as np
import pytest
from django.db import transaction
from django.utils import timezone

from endpoints.history import queue_series
from endpoints.history_import.file import parse_history
from endpoints.history_import.store import delete_imported_history, store_history
from endpoints.models import Endpoint, Replica
from endpoints.service import update_endpoint
from endpoints.snapshot_loader import load_snapshot
from gpulse.capacity import precomputed
from gpulse.capacity.cost import gpu_time
from gpulse.capacity.cost.api import CostQuery, current_cost_report
from gpulse.capacity.cost.prices import Prices
from gpulse.capacity.cost.report import cost_report
from gpulse.capacity.figures.sizings import current_spare, refresh_sizings
from gpulse.capacity.forecast.fleet import fleet_forecasts
from gpulse.capacity.models import PrecomputedResult, Run, RunState
from gpulse.capacity.tasks import precompute_steps
from gpulse.core.models import Block, Role, Sample
from gpulse.core.timeseries import rollups, store
from gpulse.core.timeseries.store import to_ms
from gpulse.core.timeseries.units import WINDOW_MS
from tests.capacity.fleets import node_with, serve

PRICES = Prices(rates=[{"gpu": "H100", "per_hour": 2}])


@pytest.fixture
def fleet(rig, monkeypatch):
    """Two endpoints that count as a large fleet. One has three days of history; holdings cover two minutes."""
    rig.now = (rig.now + timedelta(days=1)).replace(hour=14, minute=7, second=0, microsecond=0)
    monkeypatch.setattr(precomputed, "SMALL_FLEET_ENDPOINTS", 1)
    monkeypatch.setattr(timezone, "now", lambda: rig.now)
    node = node_with(rig, 3)
    serve(rig, node, [0, 1], "chat", rate=100, probe="passive"), serve(rig, node, [2], "code", probe="passive")
    for _ in range(4):
        rig.run(30, 30)
        gpu_time.record(load_snapshot(rig.now))
    times_ms = (to_ms(rig.now) // WINDOW_MS - np.arange(3 * 144, 0, -1)) * WINDOW_MS
    ones, series = np.ones(len(times_ms)), rig.view().replicas[0].row.check_series
    tokens = np.arange(len(ones)) % 7 * 100.0
    rollups.write(
        series, times_ms, {"up": 1000 * ones, "requests_per_second": 2000 * ones, "tokens_per_second": tokens}
    )
    PrecomputedResult.objects.all().delete()  # the GPUs' classes
    rig.now += timedelta(minutes=8)
    return rig


def precompute(rig):
    return len(list(precompute_steps(rig.now)))


def forecasts(rig):
    return {forecast.endpoint: forecast for forecast in fleet_forecasts(load_snapshot(rig.now), 20)}


def cost(rig, hours=48, until=None, prices=PRICES):
    return cost_report(load_snapshot(rig.now), prices, timedelta(hours=hours), until)


def import_load(rig, name, requests_per_second):
    times = (rig.now - timedelta(hours=hours) for hours in range(30, 20, -1))
    lines = ["time,requests_per_second", *(f"{time.isoformat()},{requests_per_second}" for time in times)]
    store_history(Endpoint.objects.get(name=name), parse_history("\n".join(lines).encode()), rig.now)


def write_history(rig, series, from_hours_ago, to_hours_ago, **columns):
    times_ms = (to_ms(rig.now) // WINDOW_MS - np.arange(6 * from_hours_ago, 6 * to_hours_ago, -1)) * WINDOW_MS
    rollups.write(
        series, times_ms, {name: np.resize(1.0 * np.array(of), len(times_ms)) for name, of in columns.items()}
    )


def add_pair(rig):
    """Add an endpoint with two replicas of one GPU each, and return the series of their health checks."""
    node = node_with(rig, 2, "gpu-2")
    for index in range(2):
        serve(rig, node, [index], f"part-{index}")
    urls = [endpoint.spec.url for endpoint in Endpoint.objects.filter(name__startswith="part-")]
    Endpoint.objects.filter(name__startswith="part-").delete()
    rig.endpoint("pair", None, replicas=urls, probe="passive")
    rig.run(30, 30)
    return [replica.check_series for replica in Replica.objects.filter(endpoint__name="pair")]


@pytest.fixture
def varied_fleet(fleet):
    """The fleet, with gaps, metrics that come and go, a retired replica, RunPod, an import and fresh load."""
    first, second = add_pair(fleet)
    write_history(fleet, first, 100, 1, up=[1000, 1000, 500, np.nan], tokens_per_second=[300, 0, 700])
    write_history(fleet, second, 100, 70, up=1000, tokens_per_second=200)
    write_history(fleet, second, 70, 10, up=1000)
    retired_at = fleet.now - timedelta(hours=45)
    retired = Replica.objects.create(endpoint=Endpoint.objects.get(name="pair"), key="old", retired_at=retired_at)
    write_history(fleet, retired.check_series, 90, 46, up=1000, tokens_per_second=[50, np.nan])
    fleet.endpoint("burst", None, runpod={"endpoint_id": "abc", "api_key": "k", "price_per_hour": 6})
    queue = queue_series(Endpoint.objects.get(name="burst"))
    write_history(fleet, queue, 60, 20, billed_workers=[20, 0, 10], running=[10, 0], waiting=0)
    import_load(fleet, "code", 5)
    for _ in range(3):
        fleet.run(30, 30)
        gpu_time.record(load_snapshot(fleet.now))
        store.add([store.sample(queue, fleet.now, {"billed_workers": 20, "running": 10, "waiting": 0})])
    return fleet


def costs(rig):
    spans = ((0.2, 0), (5, 0), (48, 0), (30 * 24, 0), (24, 30), (53.5, 17.3), (20 * 24, 41))
    return [cost(rig, hours, rig.now - timedelta(hours=ago)) for hours, ago in spans]


def as_a_small_fleet(compute, rig):
    with transaction.atomic(), mock.patch.object(precomputed, "SMALL_FLEET_ENDPOINTS", 10):
        PrecomputedResult.objects.all().delete()
        result = compute(rig)
        transaction.set_rollback(True)
    return result


def test_a_large_fleet_gets_the_figures_of_a_small_one_without_reading_old_history(varied_fleet):
    direct = as_a_small_fleet(lambda rig: (forecasts(rig), costs(rig)), varied_fleet)
    assert direct[0]["chat"].peak == 2
    assert {line.name for line in direct[1][2].endpoints if line.per_million_output_tokens} == {"chat", "pair"}
    assert precompute(varied_fleet) and not precompute(varied_fleet)
    Block.objects.filter(start_ms__lt=to_ms(varied_fleet.now - timedelta(days=1))).update(data=b"")
    assert (forecasts(varied_fleet), costs(varied_fleet)) == direct


def rename(rig):
    endpoint = Endpoint.objects.get(name="chat")
    update_endpoint(endpoint, endpoint.spec.model_copy(update={"name": "talk"}))


def expire_two_days(rig):
    Block.objects.filter(start_ms__lt=to_ms(rig.now - timedelta(days=3))).delete()


def test_stored_results_are_not_used_once_they_are_wrong(varied_fleet):
    def results(rig):
        return forecasts(rig), cost(rig, 20 * 24)

    def delete(rig):
        Endpoint.objects.get(name="pair").delete()

    def set_the_clock_back(rig):
        rig.now -= timedelta(hours=20)

    def stop_the_job(rig):
        rig.now += timedelta(days=2)

    for change in (rename, delete, set_the_clock_back, stop_the_job):
        precompute(varied_fleet)
        change(varied_fleet)
        assert results(varied_fleet) == as_a_small_fleet(results, varied_fleet), change.__name__
    precompute(varied_fleet)
    expire_two_days(varied_fleet)
    assert costs(varied_fleet) == as_a_small_fleet(costs, varied_fleet)


def test_a_replica_without_metrics_is_charged_and_only_its_windows_are_left_out_of_cost_per_token(fleet):
    first, second = add_pair(fleet)
    write_history(fleet, first, 6, 2, up=1000, tokens_per_second=1000)
    write_history(fleet, second, 6, 4, up=1000)

    def pair(hours, hours_ago):
        report = cost(fleet, hours, fleet.now - timedelta(hours=hours_ago))
        [line] = [line for line in report.endpoints if line.name == "pair"]
        return line.hours, line.output_tokens, line.hours_per_million_output_tokens

    assert pair(7, 1) == (6, 720_000, pytest.approx(2 / 0.72, 1e-5))
    assert pair(3, 4.2) == (4, 720_000, None)


def test_a_cost_report_up_to_now_ends_at_the_last_precomputed_window(fleet):
    def span(**query):
        report = current_cost_report(CostQuery(**query), with_spare=False)
        return report.start, report.end

    now, day = fleet.now, timedelta(days=1)
    until, minute_ago = now.replace(minute=10), now - timedelta(minutes=1)
    assert span(range="1d")[1] == now
    precompute(fleet)
    assert span(range="1d") == (until - day, until)
    assert span(start=until - 2 * day) == (until - 2 * day, until)
    assert span(month=f"{now:%Y-%m}")[1] == until
    assert span(start=until)[1] == span(end=minute_ago)[1] == now
    fleet.now += timedelta(minutes=15)
    assert span(range="1d")[1] == fleet.now


def test_a_new_server_shows_its_cost_before_any_of_it_is_precomputed(fleet):
    Block.objects.all().delete()
    fleet.now -= timedelta(minutes=8)
    precompute(fleet)
    report = current_cost_report(CostQuery(), with_spare=False)
    assert (report.end, report.total.hours > 0) == (fleet.now, True)


def test_a_request_writes_nothing(fleet):
    forecasts(fleet), cost(fleet, 30 * 24)
    assert not PrecomputedResult.objects.exists()


def test_a_fleet_that_becomes_small_keeps_no_results(fleet):
    precompute(fleet)
    Endpoint.objects.get(name="code").delete()
    assert (precompute(fleet), PrecomputedResult.objects.count()) == (0, 0)


def test_a_change_shows_at_once(fleet):
    precompute(fleet)
    before = cost(fleet)
    assert cost(fleet, prices=Prices(rates=[{"per_hour": 4}])).total.spend == pytest.approx(
        2 * before.total.spend, 1e-5
    )

    for rate in (5, 6):
        import_load(fleet, "code", rate)
        assert forecasts(fleet)["code"].peak == rate
    assert cost(fleet).total.estimated_hours == pytest.approx(before.total.estimated_hours + 10, 1e-5)
    delete_imported_history(Endpoint.objects.get(name="code"))
    assert (forecasts(fleet)["code"].peak, cost(fleet)) == (0, before)

    at = fleet.now - timedelta(days=1)
    times = {"created_at": at, "dated_at": at, "started_at": at, "ended_at": at + timedelta(hours=1)}
    sweep = {"is_sweep": True, "summary_json": {"best_rate": 8, "found_limit": True, "model": "org/model"}}
    Run.objects.create(endpoint=fleet.view().row, state=RunState.FINISHED, **sweep, **times)
    assert forecasts(fleet)["chat"].capacity == 8
    assert cost(fleet).endpoints[0].output_tokens < before.endpoints[0].output_tokens

    fleet.endpoint("chat", None, replicas=["gpu-1:8000", "gpu-2:8000"], min_ready=2), fleet.endpoint("new", "far:8000")
    after = forecasts(fleet)
    assert (after["chat"].replicas, after["chat"].replicas_needed, after["new"].run_out.status) == (2, 2, "no-data")


def test_forecasts_show_their_age_and_the_job_renews_them(fleet, as_role):
    viewer, first = as_role(Role.VIEWER), fleet.now.replace(minute=10)
    precompute(fleet)
    fleet.now += timedelta(minutes=30)
    for route in ("what-if", "node-losses"):
        assert datetime.fromisoformat(viewer.get(f"/api/v1/{route}").json()["history_until"]) == first
    for page in ("/demand", "/what-if"):
        assert "37 min ago" in viewer.get(page).text

    Endpoint.objects.get(name="code").delete()
    fleet.endpoint("new", "far:8000")
    fleet.now += timedelta(minutes=30)
    precompute(fleet)
    assert forecasts(fleet)["chat"].history_until == first + timedelta(hours=1)
    assert PrecomputedResult.objects.filter(key__startswith="forecast").count() == 2


def test_an_empty_server_writes_nothing(db):
    gpu_time.record_holdings()
    assert (list(precompute_steps(timezone.now())), Sample.objects.count()) == ([], 0)


def test_spare_gpus_are_stored_until_a_price_changes(fleet):
    write_history(fleet, fleet.view().replicas[0].row.check_series, 400, 300, up=1000, requests_per_second=20_000)
    PRICES.store()
    direct = current_spare(load_snapshot(fleet.now), PRICES)
    refresh_sizings(load_snapshot(fleet.now))
    with mock.patch("gpulse.capacity.figures.sizings.fleet_sizing", side_effect=AssertionError):
        assert current_spare(load_snapshot(fleet.now), Prices.load()) == direct
    dearer = current_spare(load_snapshot(fleet.now), Prices(rates=[{"gpu": "H100", "per_hour": 4}]))
    assert dearer[0].per_hour == 2 * direct[0].per_hour > 0
