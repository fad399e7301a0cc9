"""One process and one SQLite file, on a small disk."""

import json
import socket
import time

import pytest
from websockets.client import ClientProtocol
from websockets.uri import parse_uri

from tests.agent.stub_server import TOKEN, StubServer
from tests.faults.disk import small_disk
from tests.faults.stack import GPULSE, Stack, StackKeeper
from tests.faults.watcher import Watcher
from tests.support.installation import Installation
from tests.support.nvml import FakeNvml
from tests.support.services import wait_for


@pytest.fixture(scope="module", params=["tmpfs", pytest.param("capped files", marks=pytest.mark.real)])
def keeper(tmp_path_factory, request):
    def start(keeper):
        folder = tmp_path_factory.mktemp("embedded")
        disk = keeper.enter_context(small_disk(folder / "data", 32, may_mount=request.param == "tmpfs"))
        stack = keeper.enter_context(Stack(folder, [*disk.prefix, *GPULSE]))
        stack.disk = disk
        stack.open_embedded()
        for number in range(3):
            stack.add_agent(f"node-{number}").start()
        stack.settle()
        return stack

    with StackKeeper(start) as keeper:
        yield keeper


@pytest.fixture
def stack(keeper, request):
    with keeper.lend(request) as stack:
        yield stack


def test_the_server_is_killed(stack):
    stack.kill("up")
    stack.break_a_card(stack.agents[0])
    stack.outlast_the_silence()
    stack.revive("up")
    stack.settle()


def test_the_servers_disk_fills(stack):
    with Watcher(stack) as watcher:
        stack.disk.fill(stack.roles["up"])
        try:
            watcher.hears_of("disk is full")
            # The write-ahead log reuses the room that it has, so writes go on for a while.
            wait_for(lambda: all(len(agent.spool) > 1 for agent in stack.agents), "reports to be refused", 120)
            stack.break_a_card(stack.agents[1])
            stack.outlast_the_silence()
            assert stack.request("GET", "/").status_code == 200
        finally:
            stack.disk.empty(stack.roles["up"])
        stack.settle()
        watcher.is_live_again()


def test_a_browser_that_stops_reading_delays_nobody_and_then_skips_what_it_missed(stack, cleanup):
    stalled = cleanup(socket.socket())
    stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    stalled.connect(("127.0.0.1", stack.port))
    protocol = ClientProtocol(parse_uri(f"ws://127.0.0.1:{stack.port}/ws/live?page=/nodes/node-2"), max_size=None)
    handshake = protocol.connect()
    handshake.headers.update(stack.headers)
    protocol.send_request(handshake)
    stalled.sendall(b"".join(protocol.data_to_send()))

    missed = []
    with Watcher(stack, "/nodes/node-2") as reader:
        stack.break_a_card(stack.agents[2])
        # Far more than the buffers on the way to the stalled one hold.
        reader.wait_for(
            lambda new: missed.append(new) or sum(len(message.get("html", "")) for message in missed) > 300_000
        )
    stack.settle()

    stalled.settimeout(30)
    received, woke_ms = [], time.time() * 1000
    while not received or received[-1]["now_ms"] < woke_ms:
        protocol.receive_data(data := stalled.recv(65536))
        assert data, "the socket was closed"
        texts = [event.data for event in protocol.events_received() if getattr(event, "opcode", None) == 1]
        received += map(json.loads, texts)
    assert 0 < sum(message["now_ms"] <= missed[-1]["now_ms"] for message in received) < len(missed)


@pytest.mark.parametrize("may_mount", [True, pytest.param(False, marks=pytest.mark.real)])
def test_an_agent_loses_nothing_while_its_disk_is_full_and_the_server_is_away(tmp_path, cleanup, may_mount):
    disk, server = cleanup(small_disk(tmp_path / "disk", 1, may_mount=may_mount)), cleanup(StubServer())
    node = cleanup(Installation(tmp_path, [*disk.prefix, *GPULSE]))
    flags = ["--server", server.url, "--token", TOKEN, "--state-dir", disk.path, "--interval", 0.2]
    agent = node.start("agent", *flags, env=FakeNvml(tmp_path / "nvml").env)
    wait_for(lambda: server.reports, "a report", 60)

    def spooled():
        return len(list(disk.seen_from_here.glob("spool/*.json")))

    server.report_status = 503
    wait_for(lambda: spooled() > 2, "reports to spool")
    disk.fill(agent)
    on_disk, attempts = spooled(), len(server.requests)
    wait_for(lambda: len(server.requests) > attempts + 10, "more reports")
    assert on_disk <= spooled() <= on_disk + 1
    server.report_status, last = 200, len(server.requests)
    wait_for(lambda: set(range(last)) <= {report.sequence for report in server.reports}, "every report")
    sequences = [report.sequence for report in server.reports]
    assert len(sequences) == len(set(sequences))
