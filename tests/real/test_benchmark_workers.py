"""Benchmarks with a worker of their own, on real Redis and PostgreSQL."""

import psutil
import pytest

from gpulse.simulator.engine import SimulatedVllm
from tests.end_to_end.test_benchmark_runs import API, has_measured
from tests.support.services import wait_for

pytestmark = [pytest.mark.real, pytest.mark.timeout(300)]


def test_a_run_waits_for_its_own_worker_and_ends_with_it(gpulse, request):
    engine = SimulatedVllm().start()
    request.addfinalizer(engine.stop)
    gpulse.use_redis_and_postgres()
    gpulse.env["GPULSE_SECRET_KEY"] = "a long secret that every role shares, for this test only"
    gpulse.serve("web")
    gpulse.start("worker", "--queue", "work")
    endpoint = {"name": "chat", "url": engine.url, "allow_benchmarks": True}
    gpulse.request("POST", "/api/v1/endpoints", json=endpoint).raise_for_status()
    gpulse.wait_for_item("endpoints", state="serving")

    def start():
        wish = {"endpoint": "chat", "num_prompts": 2000, "request_rate": 5, "input_len": 16, "output_len": 8}
        address = f"{API}/{gpulse.request('POST', API, json=wish).raise_for_status().json()['id']}"
        return lambda: gpulse.request("GET", address).json()

    run = start()
    wait_for(lambda: "No worker has taken it" in (run()["reason"] or ""), "it to say that it waits")
    own_machine = {"GPULSE_DATA_DIR": str(gpulse.folder / "bench")}
    worker = gpulse.start("worker", "--queue", "bench", env=own_machine)
    wait_for(lambda: has_measured(run()), "the run to make progress", 60)
    assert gpulse.call("health", "worker", env=own_machine).stdout == "ok\n"
    worker.terminate()
    assert gpulse.wait_for_item("benchmarks", state="cancelled")["completed"] >= 3

    run, worker = start(), gpulse.start("worker", "--queue", "bench")
    wait_for(lambda: has_measured(run()), "the second run to make progress", 60)
    (child,) = psutil.Process(worker.pid).children()
    worker.kill()
    wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, "its process to end")
    gpulse.wait_for_item("benchmarks", timeout=90, state="lost")
    assert "Traceback" not in gpulse.output
