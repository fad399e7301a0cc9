import csv
from datetime import timedelta

import pytest
from django.utils import timezone
from django.utils.html import escape

from endpoints.discovery.retirement import retire_endpoints
from endpoints.history import queue_series
from endpoints.models import Endpoint
from endpoints.snapshot_loader import load_snapshot
from gpulse.capacity.cost import gpu_time
from gpulse.capacity.cost.prices import Prices
from gpulse.capacity.cost.report import cost_report
from gpulse.common.errors import InputError
from gpulse.core.models import Role, Sample, Setting
from gpulse.core.timeseries import store
from gpulse.fleetfile.apply import apply_fleet
from gpulse.fleetfile.fleet_file import read_fleet_file
from gpulse.simulator.batching.traces import Workload
from tests.capacity.fleets import node_with, put, serve
from tests.support.replay import Replay
from tests.support.rig import process

A_DOLLAR_A_SECOND = Prices(rates=[{"gpu": "H100", "per_hour": 3600}])


def watch(rig, seconds):
    for _ in range(seconds // 30):
        rig.run(30, 30)
        gpu_time.record(load_snapshot(rig.now))


def cost(rig, prices=A_DOLLAR_A_SECOND, hours=3):
    return cost_report(load_snapshot(rig.now), prices, timedelta(hours=hours))


def by_name(bills, *fields):
    return {bill.name: tuple(getattr(bill, field) for field in fields) for bill in bills}


@pytest.fixture
def rig(rig):
    """A minute before a window ends."""
    rig.now += timedelta(seconds=(540 - rig.now.timestamp()) % 600)
    return rig


@pytest.mark.parametrize(
    ("card", "labels", "price"),
    [
        ("NVIDIA A10", {}, 1),
        ("NVIDIA A10G", {}, None),
        ("NVIDIA A100-SXM4-40GB", {}, 2),
        ("NVIDIA A100-SXM4-80GB", {}, 3),
        ("NVIDIA A100 80GB PCIe", {"pool": "spot"}, 0),
    ],
)
def test_the_most_specific_rate_wins_and_names_match_by_whole_words(card, labels, price):
    rates = [{"gpu": name, "per_hour": each} for name, each in (("a10", "$1"), ("A100", 2), ("A100*80GB", 3))]
    assert Prices(rates=[*rates, {"labels": {"pool": "spot"}, "per_hour": 0}]).per_hour(card, labels) == price


def test_every_card_is_billed_once_to_its_holders_across_windows_and_packing(rig, as_role, monkeypatch):
    node = node_with(rig, 4)
    serve(rig, node, [0], "busy", gib=45, rate=100, interval="30s", probe="passive", labels={"team": "search"})
    serve(rig, node, [0], "asleep", gib=15, interval="30s", labels={"team": "ads", "owner": "bo"}).asleep = True
    put(node, 1, process(9, orphaned=True, user="ana"))
    put(node, 3, name="NVIDIA L4")
    watch(rig, 90)
    store.pack(rig.now)
    watch(rig, 60)
    found = cost(rig)
    assert (found.total.spend, found.total.idle_spend, found.unpriced_types) == (360, 150, ["NVIDIA L4"])
    assert by_name(found.owners, "spend", "idle_spend") == {"ana": (120, 120), "bo": (30, 30), "search": (90, 0)}
    assert by_name(found.endpoints, "output_tokens", "per_million_output_tokens") == {
        "asleep": (0, None),
        "busy": (9000, 7500),  # its first window had one reading, and so no rate
    }
    assert sum(sum(period.spend.values()) for period in found.periods) == pytest.approx(360)
    unpriced = cost(rig, Prices())
    assert (unpriced.total.spend, unpriced.total.hours) == (None, pytest.approx(480 / 3600, rel=1e-4))

    monkeypatch.setattr(timezone, "now", lambda: rig.now)
    viewer = as_role(Role.VIEWER)
    assert "counted in GPU-hours" in viewer.get("/cost").text
    A_DOLLAR_A_SECOND.store()
    assert "$360.00" in viewer.get("/cost", {"range": "1h"}).text
    [row, *_] = csv.DictReader(viewer.get("/api/v1/cost.csv", {"by": "owner"}).text.splitlines())
    assert (row["owner"], row["idle_spend"], row["currency"]) == ("ana", "120.0", "USD")
    assert [viewer.get(path, {"range": "9999d"}).status_code for path in ("/cost", "/api/v1/cost")] == [400, 422]


def test_a_retired_endpoint_keeps_its_tokens_and_its_owner(rig):
    serve(rig, node_with(rig, 1), [0], rate=100, interval="30s", probe="passive", labels={"team": "search"})
    watch(rig, 150)
    [before] = cost(rig).endpoints
    retire_endpoints([Endpoint.objects.get().pk], "its workload was deleted", rig.now)
    assert cost(rig).endpoints == [before] and before.output_tokens and before.owner == "search"


def test_a_pause_of_ours_and_a_silent_node_are_gaps(rig):
    node = node_with(rig, 1)
    watch(rig, 60)
    rig.now += timedelta(minutes=3)
    watch(rig, 60)
    node.is_reporting = False
    watch(rig, 90)
    assert cost(rig).total.spend == 90  # 30 s before the pause, 30 after, and 30 until the node counts as silent


def test_history_from_before_any_note_is_estimated_and_its_gaps_are_left_out(rig):
    serve(rig, node_with(rig, 2), [0, 1])
    rig.run(10, 10)
    series = rig.view().replicas[0].row.check_series
    for minutes, tenths in ((40, 1000), (30, 0)):
        store.add(
            [store.sample(series, rig.now - timedelta(minutes=minutes), {"up": 1000, "tokens_per_second": tenths})]
        )
    [bill] = cost_report(
        load_snapshot(rig.now - timedelta(minutes=15)), A_DOLLAR_A_SECOND, timedelta(hours=1)
    ).endpoints
    assert (bill.spend, bill.idle_spend, bill.estimated_hours) == (2400, 1200, bill.hours)
    assert (bill.output_tokens, bill.per_million_output_tokens) == (60_000, 40_000)


def test_an_estimate_splits_a_shared_gpu_by_memory_and_keeps_each_endpoints_tokens_apart(rig):
    node = node_with(rig, 1)
    serve(rig, node, [0], "large", gib=45)
    serve(rig, node, [0], "small", gib=15)
    rig.run(10, 10)
    for view, tenths in zip(load_snapshot(rig.now).endpoints, (1000, 10), strict=True):
        values = {"up": 1000, "tokens_per_second": tenths}
        store.add([store.sample(view.replicas[0].row.check_series, rig.now - timedelta(minutes=40), values)])
    found = cost_report(load_snapshot(rig.now - timedelta(minutes=15)), A_DOLLAR_A_SECOND, timedelta(hours=1))
    assert by_name(found.endpoints, "spend", "output_tokens") == {"large": (450, 60_000), "small": (150, 600)}


def test_runpod_is_billed_by_its_workers_and_not_added_to_another_currency(rig):
    rig.endpoint("burst", None, runpod={"endpoint_id": "abc", "api_key": "k", "price_per_hour": 6})
    series = queue_series(Endpoint.objects.get())
    for minutes, running in ((40, 10), (30, 0)):
        values = {"billed_workers": 20, "running": running, "waiting": 0}
        store.add([store.sample(series, rig.now - timedelta(minutes=minutes), values)])
    assert (cost(rig).total.spend, cost(rig).total.idle_spend) == (4, 2)
    in_euros = cost(rig, Prices(currency="eur"))
    assert (in_euros.total.spend, by_name(in_euros.endpoints, "spend", "currency")) == (None, {"burst": (4, "USD")})


def test_prices_are_set_by_the_file_the_api_and_the_form(db, as_role, tmp_path):
    def apply(text, **options):
        (tmp_path / "fleet.yaml").write_text(text)
        apply_fleet(read_fleet_file(tmp_path / "fleet.yaml", {}), **options)
        return Prices.load().per_hour("NVIDIA H100", {"pool": "spot"})

    assert apply("prices:\n  rates:\n    - {gpu: H100, per_hour: 2.50}\n") == 2.5
    assert (apply("prices: {currency: eur}"), Prices.load().currency) == (2.5, "EUR")
    with pytest.raises(InputError, match="line 3: per_huor is not a known setting; did you mean per_hour"):
        apply("prices:\n  rates:\n    - {per_huor: 2}\n")
    assert apply("endpoints: []", prune=True) is None

    admin = as_role(Role.ADMIN)
    for price, status in ((-1, 422), ("NaN", 422), (1e300, 422), (True, 422), (3, 200)):
        answer = admin.put("/api/v1/prices", {"rates": [{"per_hour": price}]}, content_type="application/json")
        assert answer.status_code == status
    assert as_role(Role.OPERATOR).put("/api/v1/prices", {}, content_type="application/json").status_code == 403
    assert 'value="3.0"' in admin.get("/cost/prices").text
    rows = {"form-TOTAL_FORMS": 2, "form-INITIAL_FORMS": 2, "form-0-per_hour": "4", "form-1-gpu": "L4"}
    for bad in ({"form-0-labels": "spot"}, {"form-0-per_hour": "inf"}, {"currency": "$"}, {"form-TOTAL_FORMS": "x"}):
        assert admin.post("/cost/prices", rows | bad).status_code == 400
    assert admin.post("/cost/prices", rows | {"form-0-labels": "pool = spot"}).status_code == 302
    assert [(rate.labels, rate.per_hour) for rate in Prices.load().rates] == [({"pool": "spot"}, 4)]


def test_a_large_fleet_is_noted_less_often_and_billed_the_same(rig, monkeypatch):
    monkeypatch.setattr(gpu_time, "GPUS_PER_INTERVAL", 1)
    node_with(rig, 8)
    for _ in range(25):
        rig.run(30, 30)
        gpu_time.record_if_due(rig.now)
        store.pack(rig.now)
    found = cost(rig)
    assert "every 240 s" in found.assumptions[0] and found.total.spend == pytest.approx(8 * 720)
    assert Sample.objects.filter(series=gpu_time.SERIES).count() == 1


def test_every_class_is_recorded_over_the_same_span_and_history_is_given_apart(rig, as_role, monkeypatch):
    node = node_with(rig, 4)
    serve(rig, node, [0], rate=100, interval="30s", probe="passive")
    put(node, 1, process(9, orphaned=True))
    watch(rig, 90)
    values = {"up": 1000, "tokens_per_second": 1000}
    store.add([store.sample(rig.view().replicas[0].row.check_series, rig.now - timedelta(minutes=40), values)])
    found = cost(rig)
    assert found.watched_hours * 3600 == pytest.approx(60, rel=1e-4)
    assert by_name(found.classes, "recorded_spend", "history_spend", "spend") == {
        "serving": (60, 600, 660),
        "idle": (60, 0, 60),
        "free": (120, 0, 120),
    }
    now = by_name(found.now.classes, "gpus", "per_hour")
    assert (now["idle"], now["free"], now["unhealthy"], found.now.total.per_hour) == (
        (1, 3600),
        (2, 7200),
        (0, 0),
        14400,
    )
    assert {line.per_hour for line in cost(rig, Prices()).now.classes} == {None}

    monkeypatch.setattr(timezone, "now", lambda: rig.now)
    A_DOLLAR_A_SECOND.store()
    viewer = as_role(Role.VIEWER)
    page = viewer.get("/cost").text
    assert "the same 1 min for every class" in page and "not known" in page and "$7,200.00" in page
    [*_, free] = csv.DictReader(viewer.get("/api/v1/cost.csv", {"by": "class"}).text.splitlines())
    assert (free["class"], free["recorded_spend"], free["watched_hours"]) == ("free", "120.0", "0.0166667")
    assert "free,2.0,0.0,7200.0,USD" in viewer.get("/api/v1/cost.csv", {"by": "now"}).text


def test_a_large_fleets_hourly_cost_is_that_of_its_last_sample_unless_that_is_old(rig, monkeypatch):
    def free():
        return by_name(cost(rig).now.classes, "gpus")["free"][0]

    monkeypatch.setattr(gpu_time, "_MAX_NODES_PER_REQUEST", 0)
    node = node_with(rig, 7)
    watch(rig, 30)
    for index in range(5):  # across the end of a window
        put(node, index, process(9, orphaned=True, pid=index + 1))
        watch(rig, 30)
        store.pack(rig.now)
        assert free() == 6 - index
    put(node, 5, process(9, orphaned=True, pid=9))
    rig.run(30, 30)
    assert (free(), cost(rig).now.at) == (2, rig.now - timedelta(seconds=30))
    rig.run(120, 30)
    assert free() == 1


@pytest.mark.parametrize(("month", "end"), [("2020-02", "2020-03-01"), ("2020-12", "2021-01-01")])
def test_a_calendar_month_is_a_span(db, as_role, month, end):
    viewer = as_role(Role.VIEWER)
    found = viewer.get("/api/v1/cost", {"month": month}).json()
    assert (found["start"], found["end"]) == (f"{month}-01T00:00:00Z", f"{end}T00:00:00Z")
    assert f'value="{end}T00:00"' in viewer.get("/cost", {"month": month}).text
    assert {viewer.get(f"/api/v1/{path}", {"month": month}).status_code for path in ("cost.csv", "slos")} == {200}


def test_a_month_that_cannot_be_used_is_named(db, as_role):
    viewer = as_role(Role.VIEWER)
    for query, cause in (("2020-13", "like 2026-11"), ("2999-01", "not begun"), ("2020-01&range=1d", "either month")):
        assert cause in viewer.get(f"/api/v1/cost?month={query}").json()["detail"]
    assert viewer.get("/cost?month=soon").status_code == 400


@pytest.mark.parametrize(
    ("first", "second"),
    [("H100", "H100"), ("H100", "nvidia h100"), ("GeForce RTX 4090", "rtx4090"), ("A100 80GB", "a100-80gb"), ("", "*")],
)
def test_two_prices_for_one_gpu_type_are_refused_unless_their_labels_differ(first, second):
    rates = [{"gpu": first, "per_hour": 2}, {"gpu": second, "per_hour": 3}]
    with pytest.raises(ValueError, match="one GPU type twice"):
        Prices(rates=rates)
    assert len(Prices(rates=[rates[0], rates[1] | {"labels": {"node": "gpu-1"}}]).rates) == 2


def test_rates_that_only_overlap_each_apply_somewhere():
    names = ("A10*", "A10", "Tesla*", "GeForce*", "*")
    prices = Prices(rates=[{"gpu": name, "per_hour": number} for number, name in enumerate(names)])
    gpus = ("NVIDIA A10G", "NVIDIA A10", "Tesla T4", "NVIDIA GeForce RTX 4090", "NVIDIA L4")
    assert [prices.per_hour(gpu, {}) for gpu in gpus] == [0, 1, 2, 3, 4]


def test_the_file_the_api_and_the_form_name_both_prices_and_stored_ones_still_open(db, as_role, tmp_path):
    rates, both = [{"gpu": "H100", "per_hour": 2}, {"gpu": "h100", "per_hour": 3}], '"H100" at 2 and "h100" at 3'
    (tmp_path / "fleet.yaml").write_text(f"prices:\n  rates:\n    - {rates[0]}\n    - {rates[1]}\n")
    with pytest.raises(InputError, match=f"line 4: .*{both}"):
        read_fleet_file(tmp_path / "fleet.yaml", {})
    admin = as_role(Role.ADMIN)
    assert both in admin.put("/api/v1/prices", {"rates": rates}, content_type="application/json").json()["detail"]
    cells = {f"form-{row}-{name}": value for row, rate in enumerate(rates) for name, value in rate.items()}
    assert escape(both) in admin.post("/cost/prices", {"form-TOTAL_FORMS": 2, "form-INITIAL_FORMS": 0} | cells).text
    assert not Prices.load().rates

    Setting.objects.create(name="prices", value={"rates": rates})
    assert Prices.load().per_hour("NVIDIA H100", {}) == 2
    for path in ("/cost", "/cost/prices", "/api/v1/prices", "/api/v1/fleet.yaml"):
        assert admin.get(path).status_code == 200


def test_an_endpoint_that_serves_with_a_replica_to_spare_shows_that_cost(rig, as_role, monkeypatch):
    rig.now = (rig.now + timedelta(hours=1)).replace(minute=5, second=0, microsecond=0)
    monkeypatch.setattr(timezone, "now", lambda: rig.now)
    Prices(rates=[{"gpu": "H100", "per_hour": 2}]).store()
    Replay(rig, replicas=2, workload=Workload(2), agent=True, probe="passive", objectives={"ttft": "500ms"})
    rig.run(320, 10)
    viewer = as_role(Role.VIEWER)
    found = viewer.get("/api/v1/cost").json()
    [spare] = found["spare"]
    assert {line["name"]: line["per_hour"] for line in found["now"]["classes"]}["idle"] == 0
    assert (spare["endpoint"], spare["removable_per_hour"]) == ("chat", 2) and 2 <= spare["per_hour"] < 4
    assert f"${spare['per_hour']:.2f} an hour, on GPUs that count as serving" in viewer.get("/cost").text
    [row] = csv.DictReader(viewer.get("/api/v1/cost.csv", {"by": "spare"}).text.splitlines())
    assert (row["endpoint"], float(row["per_hour"])) == ("chat", spare["per_hour"])
