"""`./run test --real`: gpulse itself under SIGSTOP."""

import signal
import threading
import time

import psutil
import pytest

from probes.schedule import CHECK_DEADLINE
from tests.support.scripted_server import ScriptedServer, recorded_vllm
from tests.support.services import wait_for

pytestmark = pytest.mark.real
FLEET = """
defaults: {{interval: 1s, probe_interval: 1s, stuck_after: 4s}}
alerts: {{pending: 0s}}
endpoints: [{{name: chat, url: "{url}"}}]
"""


class Gated(dict):
    """Routes that hold their answers while the gate is shut."""

    def __init__(self, routes):
        super().__init__(routes)
        self.gate, self.held = threading.Event(), set()
        self.gate.set()

    def get(self, path, default):
        if not self.gate.is_set():
            self.held.add(path)
            self.gate.wait()
        return super().get(path, default)


def test_a_server_that_is_stopped_with_requests_in_flight_pages_nobody_on_waking(gpulse, cleanup):
    engine = cleanup(ScriptedServer())
    routes = engine.routes = Gated(recorded_vllm())
    process = gpulse.serve("up", "--no-agent", fleet=FLEET.format(url=engine.url))
    wait_for(lambda: gpulse.items("endpoints")[0]["ttft_ms"], "the first latency", 60)
    routes.gate.clear()
    wait_for(lambda: {"/health", "/v1/chat/completions"} <= routes.held, "a check and a probe to be in flight")
    processes = [process, *psutil.Process(process.pid).children()]  # the server and its probe process
    for each in processes:
        each.send_signal(signal.SIGSTOP)
    time.sleep(CHECK_DEADLINE.total_seconds() + 0.5)
    for each in processes:
        each.send_signal(signal.SIGCONT)
    asked = len(engine.requests)
    wait_for(lambda: len(engine.requests) > asked, "its deadlines to pass, and its next request")
    routes.gate.set()
    wait_for(lambda: engine.paths[asked:].count("/v1/chat/completions") >= 2, "two more probes")
    lines = gpulse.request("GET", "/api/v1/history/endpoints/chat").json()["lines"]
    outcomes = {value for line in lines if line["metric"] in ("up", "answered") for value in line["values"]}
    assert (gpulse.items("incidents"), outcomes - {None}) == ([], {1})
