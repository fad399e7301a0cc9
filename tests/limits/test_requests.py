"""The limits in front of Django, around an application that reads its body as Django does."""

import asyncio
import contextlib
import json
import socket

import uvicorn
from asgiref.testing import ApplicationCommunicator

from gpulse.core.middleware import body_limit
from gpulse.core.middleware.body_limit import BodyLimit, limit_body
from gpulse.core.middleware.concurrency_limit import ConcurrencyLimit, limit_concurrency
from gpulse.server import connections

LIMIT = BodyLimit(1000, "over 1000 bytes")


class Reader:
    def __init__(self):
        self.bodies, self.may_answer = [], asyncio.Event()
        self.may_answer.set()

    async def __call__(self, scope, receive, send):
        body, message = b"", {"more_body": True}
        while message.get("more_body"):
            if (message := await receive())["type"] == "http.disconnect":
                return
            body += message["body"]
        self.bodies.append(body)
        await self.may_answer.wait()
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"{}"})


class Request(ApplicationCommunicator):
    def __init__(self, application, length=None, address="192.0.2.1"):
        headers = [] if length is None else [(b"content-length", b"%d" % length)]
        super().__init__(application, {"type": "http", "path": "/api/x", "headers": headers, "client": (address, 1)})

    async def give(self, size, more=False):
        await self.send_input({"type": "http.request", "body": b"x" * size, "more_body": more})
        for _ in range(5):
            await asyncio.sleep(0)
        return self

    async def answer(self):
        start, body = await self.receive_output(30), await self.receive_output(30)
        return start["status"], json.loads(body["body"]).get("detail"), dict(start["headers"]).get(b"retry-after")


def in_a_loop(test):
    return lambda monkeypatch: asyncio.run(test(monkeypatch, Reader()))


@in_a_loop
async def test_a_body_is_refused_by_its_length_or_at_the_first_byte_too_many(monkeypatch, reader):
    application = limit_body(reader, lambda path: LIMIT)
    assert await Request(application, 1001).answer() == (413, "over 1000 bytes", None)
    assert await (await Request(application).give(1001, more=True)).answer() == (413, "over 1000 bytes", None)
    assert (await (await Request(application, 1000).give(1000)).answer())[0] == 200
    assert reader.bodies == [b"x" * 1000]


@in_a_loop
async def test_a_body_that_stops_or_drips_is_refused_and_not_waited_for(monkeypatch, reader):
    monkeypatch.setattr(body_limit, "MAX_PAUSE_SECONDS", 0.05)
    monkeypatch.setattr(body_limit, "LINGER_SECONDS", 0.05)
    application = limit_body(reader, lambda path: BodyLimit(2**30, ""))
    stopped, dripping = await Request(application).give(2**24, more=True), Request(application)
    while await dripping.receive_nothing(0.005, 0.005):
        await dripping.give(1, more=True)
    for request in (stopped, dripping):
        assert (await request.answer())[:2] == (
            408,
            "a body must arrive at 8 KiB a second or more, with no pause of 0.05 s",
        )
        assert await request.receive_output(30) == {"type": "http.response.body"}
    assert reader.bodies == []


@in_a_loop
async def test_large_bodies_share_a_budget_that_small_ones_do_not_need(monkeypatch, reader):
    monkeypatch.setattr(body_limit, "MAX_BUFFERED_BYTES_PER_ADDRESS", 2 * 2**20)
    monkeypatch.setattr(body_limit, "MAX_BUFFERED_BYTES", 3 * 2**20)
    application = limit_body(reader, lambda path: BodyLimit(2**30, ""))

    async def send(size, address):
        return await (await Request(application, address=address).give(size)).answer()

    first = await Request(application, address="a").give(2 * 2**20, more=True)
    said = "gpulse buffers at most {}; try again in 5 s".format
    assert await send(2**20, "a") == (429, said("2 MiB at a time from one address"), b"5")
    assert await send(2 * 2**20, "b") == (429, said("3 MiB at a time in all"), b"5")
    assert [(await send(size, address))[0] for size, address in ((2**20, "b"), (2**16, "a"))] == [200, 200]
    await first.send_input({"type": "http.disconnect"})
    await first.wait(30)
    assert (await send(2 * 2**20, "a"))[0] == 200


@in_a_loop
async def test_requests_take_turns_and_none_is_served_that_has_waited_too_long_or_gone(monkeypatch, reader):
    lane = ConcurrencyLimit(2, "uploads", 30)
    application = limit_concurrency(reader, lambda scope: lane)
    reader.may_answer.clear()
    await Request(application).give(1, more=True)  # it holds no turn while it is still sending
    patient = [await Request(application).give(size) for size in (1, 2, 3)]
    await (await Request(application).give(9)).send_input({"type": "http.disconnect"})
    last = await Request(application).give(5)
    lane.wait_seconds = 0.01
    status, detail, wait = await (await Request(application).give(4)).answer()
    assert (status, wait, len(reader.bodies)) == (429, b"5", 2) and "2 uploads at a time" in detail
    reader.may_answer.set()
    assert [(await request.answer())[0] for request in (*patient, last)] == [200] * 4
    assert list(map(len, reader.bodies)) == [1, 2, 3, 5]


@contextlib.asynccontextmanager
async def serving(application):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(
            uvicorn.Config(application, lifespan="off", log_config=None, **connections.UVICORN_OPTIONS)
        )
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield listener.getsockname()
        finally:
            server.should_exit = True
            await running


@in_a_loop
async def test_a_connection_that_never_finishes_its_headers_is_closed_but_not_one_that_waits_for_us(
    monkeypatch, reader
):
    reader.may_answer.clear()
    async with serving(reader) as address, asyncio.timeout(30):
        waiting, waiting_out = await asyncio.open_connection(*address)
        waiting_out.write(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        while not reader.bodies:
            await asyncio.sleep(0.01)
        monkeypatch.setattr(connections, "HEADER_SECONDS", 0.05)
        for start in (b"", b"GET / HTTP/1.1\r\nHo"):
            incoming, outgoing = await asyncio.open_connection(*address)
            outgoing.write(start)
            assert await incoming.read() == b""
            outgoing.close()
        reader.may_answer.set()
        assert (await waiting.readuntil(b"0\r\n\r\n")).startswith(b"HTTP/1.1 200")
        waiting_out.write(b"GET / HT")
        with contextlib.suppress(ConnectionResetError):
            assert await waiting.read() == b""
        waiting_out.close()
