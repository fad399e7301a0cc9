"""What is measured is the server's time, and none of ours."""

import asyncio
import socket
import sys
import time

import pytest

from clients import sockets
from clients.generation import generate
from tests.support.services import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux's kernel is asked for times")
EVENT = b'data: {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}\n\n'


@pytest.fixture
def listener():
    """Once the kernel stamps packets, which it starts to do a moment after the first socket asks."""

    def is_stamping():
        sender.send(b"x")
        time.sleep(0.01)
        return sockets._age_seconds(receiver.recvmsg(1, 64)[1]) >= 0.01

    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as receiver:
        receiver.setsockopt(socket.SOL_SOCKET, sockets._SO_TIMESTAMPNS, 1)
        with server.accept()[0] as sender:
            wait_for(is_stamping, "the kernel to stamp packets")
            server.setblocking(False)
            yield server


def test_time_in_which_we_were_too_busy_to_read_is_not_latency(listener):
    async def probe():
        loop, started = asyncio.get_running_loop(), time.perf_counter()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        result = asyncio.create_task(generate(url, "m", deadline_seconds=30))
        with (await loop.sock_accept(listener))[0] as connection:
            while not (await loop.sock_recv(connection, 65536)).endswith(b"}"):
                pass
            await asyncio.sleep(0.05)
            connection.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(EVENT), EVENT))
            answered_within_ms = 1000 * (time.perf_counter() - started)
            time.sleep(0.5)  # holds up the whole loop
            return await result, answered_within_ms

    result, answered_within_ms = asyncio.run(probe())
    assert 50 <= result.ttft_ms == result.total_ms < answered_within_ms + 250
