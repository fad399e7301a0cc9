"""An OpenAI server on loopback that keeps a timetable, and records when it really sent each token.

As a program it prints its port. GET /log hands over the records and forgets them.
"""

import asyncio
import contextlib
import json
import sys
import threading
import time
from dataclasses import dataclass, field


@dataclass
class Served:
    headers: dict
    body: dict
    received_at: float
    token_times: list = field(default_factory=list)


@dataclass
class TimedServer:
    ttft_seconds: float = 0
    gap_seconds: float = 0
    seats: int = 10_000
    tokens_per_word: float = 1
    template_tokens: int = 0
    # As llama.cpp does after a stream, but only once the client has reused the connection, so that it always loses.
    closes_after_stream: bool = False
    drops_every: int = 0  # read every Nth generation request, and close without a response
    requests: list = field(default_factory=list)
    open_streams: int = 0
    most_streams: int = 0

    @property
    def measured(self):
        """Without the calibration's requests."""
        return [request for request in self.requests if "x-request-id" in request.headers]

    async def start(self):
        self._seats = asyncio.Semaphore(self.seats)
        self._server = await asyncio.start_server(self._connection, "127.0.0.1", 0, backlog=4096)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    async def _connection(self, reader, writer):
        with contextlib.suppress(OSError, EOFError, asyncio.CancelledError), contextlib.closing(writer):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                now, path = time.perf_counter(), first.split()[1]
                if path.endswith("completions"):
                    self.requests.append(Served(headers, json.loads(body), now))
                    if self.drops_every and len(self.requests) % self.drops_every == 0:
                        return
                    await self._generate(self.requests[-1], writer)
                    if self.closes_after_stream:
                        await reader.read(1)
                        return
                else:
                    status, text = self._page(path)
                    writer.write(f"HTTP/1.1 {status} -\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())

    def _page(self, path):
        if path == "/log":
            log, self.requests = self.requests, []
            return 200, json.dumps(
                [[request.headers.get("x-request-id"), request.received_at, request.token_times] for request in log]
            )
        if path == "/v1/models":
            return 200, json.dumps({"data": [{"id": "served", "root": "org/weights"}]})
        return 404, "{}"

    async def _generate(self, request, writer):
        body, is_chat = request.body, "messages" in request.body
        count = body.get("max_completion_tokens") or body["max_tokens"]
        words = len(str(body["messages"][0]["content"] if is_chat else body["prompt"]).split())
        usage = {
            "prompt_tokens": round(words * self.tokens_per_word) + self.template_tokens,
            "completion_tokens": count,
        }
        choice = {"index": 0, **({"delta": {"content": " word"}} if is_chat else {"text": " word"}), "logprobs": None}
        head = {"id": "cmpl-9ca2c085c958aeb3", "object": "text_completion", "created": 1798189541, "model": "served"}
        token, last = (_event(head | {"choices": [choice | {"finish_reason": end}]}) for end in (None, "length"))
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        if is_chat:
            writer.write(_event({"choices": [{"delta": {"role": "assistant", "content": ""}}]}))
        self.open_streams += 1
        self.most_streams = max(self.most_streams, self.open_streams)
        try:
            async with self._seats:
                first_at = time.perf_counter() + self.ttft_seconds
                for index in range(count):
                    await asyncio.sleep(first_at + index * self.gap_seconds - time.perf_counter())
                    if writer.is_closing():
                        return
                    request.token_times.append(time.perf_counter())
                    writer.write(token if index < count - 1 else last)
        finally:
            self.open_streams -= 1
        writer.write(_event({"choices": [], "usage": usage}) + _chunk(b"data: [DONE]\n\n") + _chunk(b""))

    def __enter__(self):
        """Serves from a thread."""
        is_ready = threading.Event()

        async def serve():
            await self.start()
            self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
            is_ready.set()
            await self._closing.wait()
            self._server.close()

        self._thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
        self._thread.start()
        is_ready.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()


def _chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def _event(value):
    return _chunk(f"data: {json.dumps(value)}\n\n".encode())


if __name__ == "__main__":
    with TimedServer(*map(float, sys.argv[1:3]), *map(int, sys.argv[3:4])) as server:
        print(server.port, flush=True)
        threading.Event().wait()
