import csv
import time
from urllib.parse import quote

import pytest

from gpulse.core.models import Role
from gpulse.dashboard.views.capacity import forecast
from gpulse.simulator.engine import SimulatedVllm
from gpulse.simulator.sweeps import sweep_file
from gpulse.simulator.traffic import traffic_profiles
from tests.support.rig import gpu, process

NAME = "=a/<b>chat"


def rows(answer):
    return list(csv.DictReader(answer.content.decode().splitlines()))


def test_an_imported_past_and_an_uploaded_sweep_give_a_date_on_the_page_in_the_api_and_as_csv(rig, as_role):
    rig.endpoint(NAME, None, replicas=[{"url": "http://gpu-1:8000"}, {"url": "http://gpu-2:8000"}])
    rig.run(10, 10)
    admin, story, name = as_role(Role.ADMIN), traffic_profiles(time.time())["chat"], quote(NAME)
    admin.post(f"/api/v1/imported-history/{name}", story.history_csv(2), content_type="text/csv")
    sweep = sweep_file(story, SimulatedVllm("org/model"))
    admin.post(f"/api/v1/benchmarks/upload?endpoint={name}&replicas=2", sweep, content_type="application/json")

    found = admin.get(f"/api/v1/demand/{name}?target=40&headroom_percent=0").json()
    assert (found["run_out"]["status"], found["replicas_needed"], len(found["backtest_days"])) == ("expected", 5, 7)
    for address in ("/demand", f"/demand/{name}"):
        page = admin.get(address).content.decode()
        assert found["run_out"]["summary"] in page
        assert NAME not in page
    [row] = rows(admin.get("/api/v1/demand.csv"))
    assert (row["endpoint"], row["run_out_likely"]) == (f"'{NAME}", found["run_out"]["likely"])
    assert sum(row["kind"] == "forecast" for row in rows(admin.get(f"/api/v1/forecast.csv?endpoint={name}"))) == 90


def test_one_free_gpu_is_promised_to_one_endpoint_and_the_other_is_told(rig, as_role):
    busy, spare = rig.node("gpu-1"), rig.node("gpu-2")
    for index, name in enumerate(("chat", "code")):
        busy.gpus.append(gpu(f"GPU-{index}", [process(72, busy.launch(port=8000 + index), pid=100 + index)]))
        rig.endpoint(name, f"http://gpu-1:{8000 + index}", node="gpu-1")
    spare.gpus = [gpu("GPU-spare-0")]
    rig.run(20, step=10)
    viewer = as_role(Role.VIEWER)

    first, second = viewer.get("/api/v1/what-if?node=gpu-1").json()["items"]
    assert (first["verdict"], first["places"]) == ("down", ["gpu-2 GPU 0"])
    assert (second["room_for"], second["notes"]) == (0, ["GPUs that would fit it went to chat."])
    losses = viewer.get("/api/v1/node-losses").json()["items"]
    assert [(loss["node"], loss["has_room"]) for loss in losses] == [("gpu-1", False), ("gpu-2", None)]
    assert [row["room_for"] for row in rows(viewer.get("/api/v1/what-if.csv?node=gpu-1"))] == ["1", "0"]
    assert [row["endpoint"] for row in rows(viewer.get("/api/v1/node-losses.csv"))] == ["chat", "code"]
    assert "went to chat" in viewer.get("/what-if?node=gpu-1&growth=").content.decode()


@pytest.mark.parametrize(
    "question",
    [
        "what-if?growth=nan",
        "what-if?node=%01",
        "what-if?node=nowhere",
        "demand?headroom_percent=100",
        "demand/chat?target=inf",
    ],
)
def test_a_bad_question_is_refused(rig, as_role, question):
    rig.endpoint()
    viewer = as_role(Role.VIEWER)
    assert viewer.get(f"/api/v1/{question}").status_code in (400, 422)
    page = viewer.get(f"/{question}")
    assert (page.status_code, b'role="alert"' in page.content) == (400, True)


def test_empty_pages_say_what_to_do(as_role):
    operator = as_role(Role.OPERATOR)
    assert all(b"Add one" in operator.get(address).content for address in ("/demand", "/what-if"))
    assert operator.get("/demand/nothing").status_code == 404


def test_a_long_table_has_pages_that_keep_the_scenario(rig, as_role, monkeypatch):
    monkeypatch.setattr(forecast, "SHORT_PAGE_SIZE", 1)
    for name in ("chat", "code"):
        rig.endpoint(name, f"http://{name}:8000", node=f"node-of-{name}")
    page = as_role(Role.VIEWER).get("/what-if?growth=2&page=2").text
    assert ('href="/demand/code"' in page, 'href="/demand/chat"' in page) == (True, False)
    assert 'href="?growth=2&amp;page=1#page">Previous' in page
    assert 'href="?growth=2&amp;page=2&amp;nodes=2#nodes">Next' in page
