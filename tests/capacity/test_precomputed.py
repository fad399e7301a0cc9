from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from django.db import OperationalError
from django.utils import timezone

from endpoints.history_import.file import parse_history
from endpoints.history_import.store import delete_imported_history, store_history
from endpoints.models import Endpoint
from endpoints.snapshot import load_snapshot
from gpulse.capacity import load, precomputed
from gpulse.capacity.cost import gpu_time
from gpulse.capacity.cost.prices import Prices
from gpulse.capacity.cost.report import cost_report
from gpulse.capacity.forecast.fleet import fleet_forecasts
from gpulse.capacity.models import PrecomputedResult, Run, RunState
from gpulse.capacity.tasks import precompute_steps
from gpulse.core.models import Role, Sample
from gpulse.core.timeseries import rollups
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


def test_stored_results_equal_computed_ones_and_read_no_history(fleet, monkeypatch):
    settled = fleet.now.replace(minute=10)

    def results():
        spans = ((0.2, settled), (5, settled), (48, settled), (30 * 24, settled), (24, settled - timedelta(hours=30)))
        return forecasts(fleet), [cost(fleet, *span) for span in spans]

    with monkeypatch.context() as small:
        small.setattr(precomputed, "SMALL_FLEET_ENDPOINTS", 10)
        computed = results()
        assert (precompute(fleet), PrecomputedResult.objects.count()) == (0, 0)
    assert computed[0]["chat"].peak == 2 and computed[1][3].endpoints[0].per_million_output_tokens
    assert precompute(fleet) and not precompute(fleet)
    monkeypatch.setattr(load, "RollupReader", None)
    assert results() == computed


def test_a_request_computes_and_stores_what_the_job_has_not_even_if_it_cannot_write(fleet, monkeypatch):
    def fail(*args, **options):
        raise OperationalError("database or disk is full")

    with monkeypatch.context() as full:
        full.setattr(PrecomputedResult.objects, "bulk_create", fail)
        unstored = forecasts(fleet), cost(fleet, 30 * 24)
    assert (forecasts(fleet), cost(fleet, 30 * 24)) == unstored
    assert precompute(fleet) == 0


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
    sweep = {"is_sweep": True, "summary_json": {"best_rate": 8, "found_limit": True}}
    Run.objects.create(endpoint=fleet.view().row, state=RunState.FINISHED, **sweep, **times)
    assert forecasts(fleet)["chat"].capacity == 8
    assert cost(fleet).endpoints[0].output_tokens < before.endpoints[0].output_tokens

    fleet.endpoint("chat", None, replicas=["gpu-1:8000", "gpu-2:8000"], min_ready=2), fleet.endpoint("new", "far:8000")
    after = forecasts(fleet)
    assert (after["chat"].replicas, after["chat"].replicas_needed, after["new"].run_out.status) == (2, 2, "no-data")


def test_results_show_their_age_and_the_job_renews_them(fleet, as_role):
    viewer, first = as_role(Role.VIEWER), fleet.now.replace(minute=10)
    precompute(fleet)
    fleet.now += timedelta(minutes=30)
    for route in ("what-if", "node-losses", "cost"):
        assert datetime.fromisoformat(viewer.get(f"/api/v1/{route}").json()["history_until"]) == first
    for page in ("/demand", "/what-if", "/cost"):
        assert "37 min ago" in viewer.get(page).text
    assert cost(fleet, 0.2).total.hours == 0

    Endpoint.objects.get(name="code").delete()
    fleet.endpoint("new", "far:8000")
    fleet.now += timedelta(minutes=30)
    precompute(fleet)
    assert forecasts(fleet)["chat"].history_until == cost(fleet).history_until == first + timedelta(hours=1)
    assert PrecomputedResult.objects.filter(key__startswith="forecast").count() == 2


def test_gpu_hours_count_until_now_when_the_job_is_behind(fleet):
    fleet.now = fleet.now.replace(hour=23, minute=50)
    precompute(fleet)
    hours = cost(fleet, 30 * 24).total.hours
    fleet.now += timedelta(minutes=30)
    for _ in range(3):
        fleet.run(30, 30)
        gpu_time.record(load_snapshot(fleet.now))
    found = cost(fleet, 30 * 24)
    assert found.history_until.astimezone(UTC).strftime("%H:%M") == "23:40"
    assert found.total.hours == pytest.approx(hours + 3 / 60, abs=0.001)


def test_an_empty_server_writes_nothing(db):
    gpu_time.record_holdings()
    assert (list(precompute_steps(timezone.now())), Sample.objects.count()) == ([], 0)
