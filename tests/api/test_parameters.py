"""No route ignores a parameter, a field or a body. The routes come from the URL configuration."""

import csv
import io
import re
from datetime import timedelta
from html import unescape

import pytest

from endpoints.snapshot_loader import load_snapshot
from endpoints.state.uptime import extend_intervals
from gpulse.capacity.cost import gpu_time
from gpulse.capacity.cost.prices import Prices
from tests.capacity.benchmarks import samples
from tests.capacity.fleets import node_with, serve
from tests.dashboard.least_roles import LEAST_ROLES
from tests.dashboard.test_access import every_route

JSON = "application/json"
FOR_PEOPLE = ("/api/v1/", "/api/v1/docs")


def path_of(route):
    return re.sub(r"<\w+>|\{\w+\}", "999999", route)


def operations(client):
    paths = client.get("/api/v1/openapi.json").json()["paths"]
    return [(method.upper(), path, operation) for path in paths for method, operation in paths[path].items()]


def test_every_route_refuses_an_unknown_parameter_and_lists_its_own(as_role):
    admin, wrong = as_role("admin"), []
    declared = {
        (method, path_of(path)): [item["name"] for item in operation["parameters"] if item["in"] == "query"]
        for method, path, operation in operations(admin)
    }
    routes = [route for route in every_route() if route.startswith(("/api/", "/metrics")) and route not in FOR_PEOPLE]
    for method, path in ((method, path_of(route)) for route in routes for method in LEAST_ROLES[route]):
        response = admin.generic(method, f"{path}?colour=red")
        known = ", ".join(sorted(declared.get((method, path), []))) or "none"
        expected = {"detail": f"'colour' is not a parameter of this route, which takes {known}"}
        if response.status_code != 422 or response.json() != expected:
            wrong.append((method, path, response.status_code))
    assert len(routes) > 80 and wrong == []


def test_every_route_refuses_a_body_that_it_does_not_take(as_role):
    admin = as_role("admin")
    statuses = {
        (method, path): admin.generic(method, path_of(path), '{"comment": "mine"}', JSON).status_code
        for method, path, operation in operations(admin)
        if "requestBody" not in operation
    }
    assert set(statuses.values()) == {422}, statuses


def test_every_json_body_forbids_unknown_fields_at_every_depth(as_role):
    admin = as_role("admin")
    schemas = admin.get("/api/v1/openapi.json").json()["components"]["schemas"]

    def named_in(value):
        return set(re.findall(r"#/components/schemas/([\w-]+)", str(value)))

    names = named_in([operation.get("requestBody") for *_, operation in operations(admin)])
    while more := named_in([schemas[name] for name in names]) - names:
        names |= more
    lenient = [name for name in names if "properties" in schemas[name] and "additionalProperties" not in schemas[name]]
    assert len(names) > 20 and lenient == []


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("incidents?state=open&state=resolved", "state is given 2 times"),
        ("fleet/history?range=1h&start=2020-01-01&end=2020-01-02", "at most two of range, start and end"),
        ("uptime?start=2020-01-02&end=2020-01-01", "start must be before end"),
        ("uptime?start=2990-01-01&end=2990-01-02", "start must be in the past"),
        ("cost?start=2020-01-01&end=2022-01-01", "at most 366d"),
        ("node-losses?node=nowhere", "no node called nowhere"),
    ],
)
def test_a_parameter_that_cannot_be_honoured_is_named(as_role, url, problem):
    response = as_role("viewer").get(f"/api/v1/{url}")
    assert response.status_code in (400, 422) and problem in response.json()["detail"]


def test_a_setting_beside_an_uploaded_file_is_refused_instead_of_ignored(admin):
    responses = [
        admin.post("/api/v1/benchmarks/upload", {"file": io.BytesIO(b"{}"), "endpoint": "chat"}),
        admin.post("/api/v1/diagnose", {"log": "a line", "as": "ray"}),
        admin.post("/api/v1/diagnose", {"log": "a line", "as": "ray"}, JSON),
        admin.post(
            "/api/v1/imported-history/chat?metric=running", "time,waiting\n1740960600,1\n1740961200,2", "text/csv"
        ),
    ]
    for response, problem in zip(responses, ("'endpoint'", "'as'", "`as`", "metric="), strict=True):
        assert problem in response.json()["detail"]


def test_node_losses_honours_node(admin):
    assert [loss["node"] for loss in admin.get("/api/v1/node-losses?node=gpu-2").json()["items"]] == ["gpu-2"]


def test_a_benchmarks_history_honours_start_and_end(admin, rig):
    run = samples.send(admin, samples.file_of(samples.sweep(rig.now - timedelta(hours=1))), endpoint="chat")
    url = f"/api/v1/benchmarks/{run.json()['items'][0]['id']}/history"
    start = admin.get(url).json()["start_ms"] // 1000 + 70
    part = admin.get(url, {"start": start, "range": "1m"}).json()
    assert (part["start_ms"], part["end_ms"]) == (start * 1000, start * 1000 + 60_000)
    assert all(part["start_ms"] <= at <= part["end_ms"] for line in part["lines"] for at in line["times_ms"])


@pytest.fixture
def past_span(rig, monkeypatch):
    """The middle ten of thirty minutes in which one GPU was held, and its endpoint served."""
    monkeypatch.setattr("django.utils.timezone.now", lambda: rig.now)
    rig.now += timedelta(seconds=-rig.now.timestamp() % 600)
    began = rig.now
    Prices(rates=[{"per_hour": 60}]).store()
    serve(rig, node_with(rig, 1), [0], "chat", interval="30s", probe="passive")
    for _ in range(60):
        rig.run(30, 30)
        gpu_time.record(load_snapshot(rig.now))
        extend_intervals(rig.now, began)
    return {"start": (began + timedelta(minutes=10)).isoformat(), "end": (began + timedelta(minutes=20)).isoformat()}


def test_cost_and_uptime_honour_start_and_end(past_span, as_role):
    viewer = as_role("viewer")
    for span in (past_span, {"end": past_span["end"], "range": "10m"}, {"start": past_span["start"], "range": "10m"}):
        assert viewer.get("/api/v1/cost", span).json()["total"]["spend"] == pytest.approx(10)
        [uptime] = viewer.get("/api/v1/uptime", span).json()["items"]
        assert (uptime["up_seconds"], uptime["unknown_seconds"]) == (600, 0)
    [uptime] = viewer.get("/api/v1/uptime", {"start": past_span["end"], "end": "2999-01-01"}).json()["items"]
    assert (uptime["up_seconds"], uptime["unknown_seconds"]) == (600, 0)

    page = viewer.get("/cost", past_span | {"range": "7d"})
    sheet = viewer.get(unescape(re.search(r'href="([^"]+)">CSV', page.text)[1]))
    assert [float(row["spend"]) for row in csv.DictReader(io.StringIO(sheet.text))] == [pytest.approx(10)]
    assert "Start must be before end" in viewer.get("/cost", {"start": "2020-01-02", "end": "2020-01-01"}).text


def test_pages_open_with_a_tracking_parameter_and_pass_none_to_the_api(admin):
    incident = admin.get("/api/v1/incidents").json()["items"][0]["id"]
    pages = [route for route, methods in LEAST_ROLES.items() if "GET" in methods and not re.search("<|/api/", route)]
    pages = [page for page in pages if not re.match("/(metrics|healthz|ledger|login/oidc)", page)]
    pages += [f"/incidents/{incident}", "/nodes/gpu-1", "/endpoints/chat", "/demand/chat"]
    links = set()
    for page in pages:
        response = admin.get(page, {"utm_source": "chat", "node": "gpu-1", "endpoint": "chat", "page": "1"})
        assert response.status_code == 200, page
        links |= set(re.findall(r'="(/api/v1/[^"]+)"', response.text))
    statuses = {link: admin.get(unescape(link)).status_code for link in links}
    assert len(links) > 15 and set(statuses.values()) == {200}, statuses
