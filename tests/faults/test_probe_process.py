"""The probe process dies under a running server."""

import contextlib
import os
import signal

import psutil

from gpulse.clients.generation_probe import CHAT_PATH
from tests.support.scripted_server import HANG, ScriptedServer, recorded, recorded_vllm
from tests.support.services import wait_for

FLEET = """
alerts: {{pending: 0s, group_wait: 0s}}
receivers: [{{name: ops, webhook: "{hook}/hook"}}]
endpoints: [{{name: chat, url: "{engine}", interval: 1s, probe_interval: 1s, stuck_after: 6s}}]
"""


def probe_process_of(server):
    def find():
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(server.pid).children()
            return next((child for child in children if "probes.child" in child.cmdline()), None)

    return wait_for(find, "the probe process")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_probe_process_that_is_killed_in_mid_probe_pages_nobody_and_a_later_freeze_does(gpulse, cleanup):
    def probes_sent():
        return engine.paths.count(CHAT_PATH)

    def paged():
        incidents = [incident for request in hook.requests for incident in request.body["incidents"]]
        return [incident["rule"] for incident in incidents if incident["endpoint"]]

    idle = recorded_vllm() | {"/metrics": 'vllm:num_requests_running{engine="0"} 0\n'}
    engine, hook = cleanup(ScriptedServer(idle)), cleanup(ScriptedServer({"/hook": ""}))
    server = gpulse.serve("up", "--no-agent", fleet=FLEET.format(hook=hook.url, engine=engine.url))
    gpulse.wait_for_item("endpoints", state="serving")
    first = probe_process_of(server)
    assert os.getpgid(first.pid) != os.getpgid(server.pid)  # so that Ctrl-C does not reach it

    engine.routes[CHAT_PATH], before = HANG, probes_sent()
    wait_for(lambda: probes_sent() > before, "a probe to be in flight", 60)
    first.kill()
    engine.routes[CHAT_PATH], before = recorded("chat-stream.sse"), probes_sent()
    wait_for(lambda: probes_sent() >= before + 6, "probing to go on for longer than stuck_after", 60)
    lines = gpulse.request("GET", "/api/v1/history/endpoints/chat").json()["lines"]
    outcomes = {value for line in lines if line["metric"] in ("up", "answered") for value in line["values"]}
    assert (outcomes - {None}, [incident for incident in gpulse.items("incidents") if incident["endpoint"]]) == (
        {1},
        [],
    )

    engine.routes[CHAT_PATH] = HANG
    assert wait_for(paged, "the freeze to be paged", 60) == ["stuck-queue"]

    second = probe_process_of(server)
    server.send_signal(signal.SIGKILL)
    wait_for(lambda: has_ended(second), "the probe process to follow its parent")
    assert "Traceback" not in gpulse.output and gpulse.output.count("The probe process") == 1
