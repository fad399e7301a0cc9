"""What is measured is the server's time, and none of ours."""

import asyncio
import socket
import sys
import time

import pytest

from gpulse.clients import generation_probe, sockets
from gpulse.clients.generation_probe import ProbePrompt, generate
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


HEAD = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"
TOKEN = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'


async def asked(listener, **options):
    """A probe under way, and the server's end of it once the request has come."""
    loop, url = asyncio.get_running_loop(), f"http://127.0.0.1:{listener.getsockname()[1]}"
    result = asyncio.create_task(generate(url, "m", deadline_seconds=30, **options))
    connection, request = (await loop.sock_accept(listener))[0], b""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while not request.endswith(b"}}"):
        request += await loop.sock_recv(connection, 2**20)
    return result, connection, request


def test_tokens_that_are_parsed_together_keep_their_own_times(listener, monkeypatch):
    monkeypatch.setattr(generation_probe, "_BATCH_SECONDS", 0.5)

    async def probe():
        result, connection, _ = await asked(listener)
        with connection:
            for piece in (HEAD, TOKEN, EVENT):
                connection.send(piece)
                await asyncio.sleep(0.1)
        return await result

    assert asyncio.run(probe()).itl_ms >= 99


def test_tokens_that_arrive_faster_than_they_are_taken_are_all_read(listener, monkeypatch):
    monkeypatch.setattr(sockets, "READ_BYTES", len(TOKEN))
    monkeypatch.setattr(sockets, "_MAX_UNREAD_BYTES", 20 * (len(TOKEN) + sockets._BYTES_PER_READ))

    async def probe():
        result, connection, _ = await asked(listener)
        with connection:
            connection.send(HEAD + 40 * TOKEN + EVENT)
        return await result

    result = asyncio.run(probe())
    assert (result.outcome, result.tokens) == ("answered", 41)


def test_a_flood_of_tiny_reads_that_nothing_takes_is_left_in_the_kernel(listener, monkeypatch):
    monkeypatch.setattr(sockets, "READ_BYTES", 1)

    async def flood():
        client = await sockets.connect(*listener.getsockname())
        with (await asyncio.get_running_loop().sock_accept(listener))[0] as connection:
            connection.send(b"x" * 10_000)
            for _ in range(10_000):
                await asyncio.sleep(0)
        client.close()
        return len(client._unread)

    assert asyncio.run(flood()) < 5_000


def test_a_request_larger_than_the_sockets_buffers_does_not_block_the_loop(listener):
    async def probe():
        result, connection, request = await asked(listener, question=ProbePrompt("x" * 20_000_000))
        with connection:
            connection.send(HEAD + EVENT)
        return (await result).outcome, request.count(b"x" * 1000)

    assert asyncio.run(probe()) == ("answered", 20_000)
