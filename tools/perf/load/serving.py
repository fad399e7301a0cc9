"""A minimal HTTP/1.1 server. It must be cheap, since it shares its cores with what is measured."""

import asyncio
import re
from collections.abc import Callable
from typing import cast

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
Handler = Callable[[str, asyncio.Transport], None]


async def listen(handle: Handler) -> int:
    """Listen on loopback, and return the port. `handle` gets each request's path, and writes the response."""
    server = await asyncio.get_running_loop().create_server(lambda: _Connection(handle), "127.0.0.1", 0)
    return int(server.sockets[0].getsockname()[1])


def answer(body: bytes, content_type: bytes = b"application/json", status: bytes = b"200 OK") -> bytes:
    return b"HTTP/1.1 %b\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n%b" % (status, content_type, len(body), body)


class _Connection(asyncio.Protocol):
    def __init__(self, handle: Handler) -> None:
        self._handle, self._received = handle, b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, has_ended, rest = self._received.partition(b"\r\n\r\n")
        length = int(found[1]) if (found := _LENGTH.search(head)) else 0
        if has_ended and len(rest) >= length:
            self._received = rest[length:]
            self._handle(head.split(b" ", 2)[1].decode(), self._transport)
