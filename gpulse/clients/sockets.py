"""Sockets that record when bytes were sent and when they arrived, even if this process reads them late.

Arrival times come from the kernel. Reading the clock in Python would count each wait for a CPU as server latency.
"""

import asyncio
import socket
import struct
import sys
import time
from collections import deque
from contextlib import suppress

import anyio
from anyio.abc import ByteStream

READ_BYTES = 64 * 1024
_SO_TIMESTAMPNS = 35  # a Linux option that the `socket` module has no constant for
_TIMESPEC = struct.Struct("ll")
_MAX_UNREAD_BYTES = 2**20  # beyond this, reading pauses and TCP backpressure slows the sender
_BYTES_PER_READ = 256  # what a queued read takes beside its data


class TimedSocket(ByteStream):
    """A socket that timestamps each read.

    It reads as soon as data arrives, because the kernel merges unread packets and keeps only the last timestamp.
    """

    def __init__(self, connected: socket.socket) -> None:
        self.sent_at = self.arrived_at = time.perf_counter()  # the times of the last `send` and the last `receive`
        self.batch_seconds = 0.0  # how long `receive` lets further reads queue up, once it has had to wait for one
        self._socket = connected
        self._loop = asyncio.get_running_loop()
        self._unread: deque[tuple[bytes | OSError, float]] = deque()
        self._unread_bytes = 0
        self._has_unread = asyncio.Event()
        self._is_listening = False
        self._listen(True)

    @property
    def is_readable(self) -> bool:
        return bool(self._unread)

    def _listen(self, wanted: bool) -> None:
        if wanted and not self._is_listening:
            self._loop.add_reader(self._socket.fileno(), self._read)
        elif self._is_listening and not wanted:
            self._loop.remove_reader(self._socket.fileno())
        self._is_listening = wanted

    def _read(self) -> None:
        data: bytes | OSError
        try:
            data, ancillary, _, _ = self._socket.recvmsg(READ_BYTES, socket.CMSG_SPACE(_TIMESPEC.size))
        except BlockingIOError:
            return
        except OSError as error:
            data, ancillary = error, []
        # Kernel timestamps use the wall clock, which can jump, so never let an arrival time precede the request.
        self._unread.append((data, max(time.perf_counter() - _age_seconds(ancillary), self.sent_at)))
        size = len(data) if isinstance(data, bytes) else 0
        self._unread_bytes += size
        self._listen(size > 0 and self._unread_bytes + len(self._unread) * _BYTES_PER_READ < _MAX_UNREAD_BYTES)
        self._has_unread.set()

    async def receive(self, max_bytes: int = READ_BYTES) -> bytes:
        while not self._unread:
            self._has_unread.clear()
            self._listen(True)
            await self._has_unread.wait()
            if self.batch_seconds:
                await asyncio.sleep(self.batch_seconds)
        data, self.arrived_at = self._unread.popleft()
        if isinstance(data, OSError):
            raise data
        if not data:
            raise anyio.EndOfStream
        if len(data) > max_bytes:
            self._unread.appendleft((data[max_bytes:], self.arrived_at))
        self._unread_bytes -= min(len(data), max_bytes)
        return data[:max_bytes]

    async def send(self, item: bytes) -> None:
        self.sent_at = time.perf_counter()
        await self._loop.sock_sendall(self._socket, item)

    async def send_eof(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        self._listen(False)
        self._socket.close()


def _age_seconds(ancillary: list[tuple[int, int, bytes]]) -> float:
    """Return how long ago the kernel received the data, or 0 if it gave no timestamp."""
    for level, kind, value in ancillary:
        if (level, kind, len(value)) == (socket.SOL_SOCKET, _SO_TIMESTAMPNS, _TIMESPEC.size):
            seconds, nanoseconds = _TIMESPEC.unpack(value)
            return max(time.time_ns() - int(seconds * 10**9 + nanoseconds), 0) / 1e9
    return 0


async def connect(address: str, port: int) -> TimedSocket:
    """Open a TCP connection to an IP address. Raises OSError."""
    opened = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        opened.setblocking(False)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if sys.platform == "linux":
            with suppress(OSError):  # a sandbox may not support this option
                opened.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        await asyncio.get_running_loop().sock_connect(opened, (address, port))
    except BaseException:
        opened.close()
        raise
    return TimedSocket(opened)
