import csv
import io

import pytest

from gpulse.core.models import Role

API = "/api/v1"


def sheet(client, route):
    answer = client.get(f"{API}/{route}")
    assert answer["Content-Type"].startswith("text/csv"), answer.content
    return list(csv.DictReader(io.StringIO(answer.content.decode())))


def items(client, route, field):
    return [item[field] for item in client.get(f"{API}/{route}").json()["items"]]


def test_a_list_and_its_csv_take_the_same_filters(admin):
    for name, query, field, expected in (
        ("nodes", "label=zone=e*", "name", ["gpu-1"]),
        ("gpus", "label=zone", "uuid", ["GPU-1", "GPU-2"]),
        ("gpus", "node=gpu-2", "uuid", ["GPU-2"]),
        ("endpoints", "label=team=search", "name", ["chat"]),
        ("endpoints", "label=team&state=down", "name", ["broken"]),
        ("endpoints", "node=gpu-1", "name", ["chat"]),
        ("incidents", "label=team=a*", "endpoint", ["broken"]),
        ("events", "label=zone=us&kind=xid", "node", ["gpu-2"]),
        ("changes", "label=team=nobody", "endpoint", []),
    ):
        assert items(admin, f"{name}?{query}", field) == expected, name
        assert [row[field] for row in sheet(admin, f"{name}.csv?{query}")] == expected, name
    assert [row["summary"] for row in sheet(admin, "changes.csv")] == items(admin, "changes", "summary")
    card = sheet(admin, "gpus.csv")[0]
    assert (card["temperature_celsius"], card["power_watts"]) == ("60.0", "")
    assert set(items(admin, "probes?endpoint=chat", "outcome")) == {"answered"}
    assert admin.get(f"{API}/endpoints/burst").json()["serverless"]["queue"]["workers"] == {"idle": 1}


def test_history_is_chosen_by_metric_and_subject_and_comes_as_csv(admin):
    lines = admin.get(f"{API}/history/nodes/gpu-1?metric=utilization_percent&metric=power_watts").json()["lines"]
    assert [(line["metric"], set(line["values"])) for line in lines] == [
        ("utilization_percent", {40}),
        ("power_watts", {None}),
    ]
    rows = sheet(admin, f"history.csv?node=gpu-1&subject={lines[0]['subject']}&metric=utilization_percent")
    assert [list(row.values())[1:] for row in rows] == [[lines[0]["subject"], "40.0"]] * len(lines[0]["values"])
    assert "50.0" in {row["ttft_ms"] for row in sheet(admin, "history.csv?endpoint=chat")}

    assert "known here: memory_used_bytes" in admin.get(f"{API}/history/nodes/gpu-1?metric=heat").json()["detail"]
    assert admin.get(f"{API}/history.csv?node=gpu-1&endpoint=chat").status_code == 400
    assert admin.get(f"{API}/nodes/a%00b").status_code == admin.get(f"{API}/events?kind=%00").status_code == 400


def test_the_buttons_of_the_overview_and_the_node_page_are_routes(admin, rig, as_role):
    (found,) = items(admin, "discoveries", "id")
    assert as_role(Role.VIEWER).post(f"{API}/discoveries/{found}/watch").status_code == 403
    assert admin.post(f"{API}/discoveries/{found}/watch").json()["url"] == "http://gpu-2:8000"
    assert admin.post(f"{API}/discoveries/{found}/watch").status_code == 404

    rig.nodes[1].gpus = []
    rig.run(10, 10)
    assert admin.delete(f"{API}/nodes/gpu-2/missing-gpus").json() == {"forgotten": 1}


@pytest.mark.parametrize("address", ["/api/v1/nodes/a%00", "/api/v1/incidents?node=%00", "/what-if?node=%00"])
def test_a_nul_in_an_address_is_refused_before_any_query(as_role, address):
    answer = as_role(Role.VIEWER).get(address)
    assert (answer.status_code, "NUL" in answer.json()["detail"]) == (400, True)
