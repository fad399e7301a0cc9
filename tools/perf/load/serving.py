"""A minimal HTTP/1.1 server. It must be cheap, since it shares its cores with what is measured."""

import asyncio
import re
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_SO_TIMESTAMPNS = 35  # Linux's; Python's socket module does not name it
_TIMESPEC = struct.Struct("ll")


@dataclass(frozen=True)
class Request:
    path: str
    arrived_at: float  # by the kernel's clock, so it does not depend on when this process was next scheduled
    connection: socket.socket

    def respond(self, data: bytes) -> None:
        """Send all or part of the response, unless the client has gone."""
        with suppress(OSError):
            self.connection.sendall(data)


Handler = Callable[[Request], None]


async def listen(handle: Handler) -> int:
    """Listen on loopback, and return the port. `handle` gets each request, and responds to it."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    asyncio.get_running_loop().add_reader(listener, lambda: _Connection(listener.accept()[0], handle))
    return int(listener.getsockname()[1])


def answer(body: bytes, content_type: bytes = b"application/json", status: bytes = b"200 OK") -> bytes:
    return b"HTTP/1.1 %b\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n%b" % (status, content_type, len(body), body)


class _Connection:
    """Reads requests from a plain socket, because asyncio's transports drop the kernel's timestamps."""

    def __init__(self, connection: socket.socket, handle: Handler) -> None:
        self._socket, self._handle, self._received = connection, handle, b""
        asyncio.get_running_loop().add_reader(connection, self._read)

    def _read(self) -> None:
        data = b""
        with suppress(ConnectionError):
            data, stamps, _, _ = self._socket.recvmsg(65536, socket.CMSG_SPACE(_TIMESPEC.size))
        if not data:
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()
            return
        self._received += data
        head, has_ended, rest = self._received.partition(b"\r\n\r\n")
        length = int(found[1]) if (found := _LENGTH.search(head)) else 0
        if has_ended and len(rest) >= length:
            self._received = rest[length:]
            seconds, nanoseconds = _TIMESPEC.unpack(stamps[0][2]) if stamps else (time.time(), 0)
            self._handle(Request(head.split(b" ", 2)[1].decode(), seconds + nanoseconds / 1e9, self._socket))
