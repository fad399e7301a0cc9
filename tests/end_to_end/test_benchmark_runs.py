import json
import signal
import sqlite3
from contextlib import closing

import pytest
import redis

from gpulse.simulator.engine import SimulatedVllm
from tests.support.services import wait_for

API = "/api/v1/benchmarks"


@pytest.mark.parametrize("mode", ["embedded", pytest.param("celery", marks=pytest.mark.real)])
def test_a_run_is_started_watched_and_cancelled(gpulse, request, mode):
    engine = SimulatedVllm().start()
    request.addfinalizer(engine.stop)
    if mode == "celery":
        gpulse.use_redis_and_postgres()
    fleet = f"endpoints: [{{name: chat, url: '{engine.url}', allow_benchmarks: true}}]"
    server = gpulse.serve("up", "--no-agent", fleet=fleet)
    gpulse.wait_for_item("endpoints", state="serving")

    def start_and_watch():
        wish = {"endpoint": "chat", "num_prompts": 2000, "request_rate": 5, "input_len": 16, "output_len": 8}
        address = f"{API}/{gpulse.request('POST', API, json=wish).raise_for_status().json()['id']}"
        if mode == "celery":
            with redis.Redis.from_url(gpulse.env["GPULSE_REDIS_URL"]) as client:
                client.flushall()
        wait_for(lambda: has_measured(gpulse.request("GET", address).json()), "the run to make progress", 60)
        return address

    address = start_and_watch()
    gpulse.request("POST", f"{address}/cancel").raise_for_status()
    gpulse.wait_for_item("benchmarks", state="cancelled", reason="tests cancelled it.")
    run = gpulse.request("GET", address).json()
    assert run["result"]["partial"] and 3 <= run["completed"] < 2000 and run["median_ttft_ms"] > 15
    assert (run["replicas"], run["settings"]["versions"]) == (1, ["0.32.0"])

    if mode == "embedded":
        start_and_watch()
        server.send_signal(signal.SIGTERM)
        server.wait(30)
        with closing(sqlite3.connect(gpulse.folder / "data" / "gpulse.sqlite3")) as database:
            state, reason, result = database.execute(
                "SELECT state, reason, result FROM capacity_run WHERE id = 2"
            ).fetchone()
        assert (state, json.loads(result)["completed"] >= 3) == ("cancelled", True) and "was stopped" in reason
    assert "Traceback" not in gpulse.output


def has_measured(run):
    assert run["state"] in ("queued", "running"), run["reason"]
    return run["progress"] and run["progress"]["phase"] == "measuring" and run["progress"]["completed"] >= 3
