"""Connections that know when their bytes left and arrived, however long this process took to come round to them.

Arrivals are timed by the kernel. A clock read in Python would count every wait for the GIL as the server's latency.
"""

import asyncio
import socket
import ssl
import struct
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import anyio
import httpcore
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from gpulse.clients.limits import MAX_HEADER_BYTES, LimitExceeded, format_limit

_SO_TIMESTAMPNS = 35  # Linux's, which `socket` does not name
_TIMESPEC = struct.Struct("ll")
_READ_BYTES = 64 * 1024
_MAX_QUEUED_READS = 16  # reads. After that the sender has to wait
_DO_NOT_WAIT = getattr(socket, "MSG_DONTWAIT", 0)
MAX_READER_THREADS, READER_IDLE_SECONDS = 32, 2
_GATHER_SECONDS = 0.05  # each piece has its time already, so the loop may take several at once
_READER_THREADS, _FREE_READERS = (
    ThreadPoolExecutor(MAX_READER_THREADS, "stream"),
    threading.Semaphore(MAX_READER_THREADS),
)


class TimedSocket(ByteStream):
    """Read as soon as anything comes, since the kernel merges what waits and keeps only the last time of it."""

    def __init__(self, connected: socket.socket) -> None:
        self.sent_at = self.arrived_at = time.perf_counter()  # of the last `send` and the last `receive`
        self._socket, self._loop = connected, asyncio.get_running_loop()
        self._unread: deque[tuple[bytes | OSError, float]] = deque()
        self._has_unread = asyncio.Event()
        self._is_listening = False
        self._begin()

    def _begin(self) -> None:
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
        with suppress(BlockingIOError):
            self._listen(self._take(self._socket, _DO_NOT_WAIT))
            self._has_unread.set()

    def _take(self, source: socket.socket, flags: int) -> bool:
        """Whether to go on reading. Raises BlockingIOError if nothing has come."""
        data: bytes | OSError
        try:
            data, notes, _, _ = source.recvmsg(_READ_BYTES, socket.CMSG_SPACE(_TIMESPEC.size), flags)
        except BlockingIOError:
            raise
        except OSError as error:
            data, notes = error, []
        # The kernel's clock is the time of day, which may be set. No answer comes before its request.
        self._unread.append((data, max(time.perf_counter() - _age_seconds(notes), self.sent_at)))
        return isinstance(data, bytes) and bool(data) and len(self._unread) < _MAX_QUEUED_READS

    async def receive(self, max_bytes: int = _READ_BYTES) -> bytes:
        while not self._unread:
            self._has_unread.clear()
            self._listen(True)
            await self._has_unread.wait()
        data, self.arrived_at = self._unread.popleft()
        if isinstance(data, OSError):
            raise data
        if not data:
            raise anyio.EndOfStream
        if len(data) > max_bytes:
            self._unread.appendleft((data[max_bytes:], self.arrived_at))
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


class ThreadReadSocket(TimedSocket):
    """For a stream of tokens. A busy loop comes round only after several, and would time the first by the last.

    So a thread waits inside the read, where it needs no GIL. The loop reads after a silence, or if none is free.
    """

    _is_watched = _is_announced = _is_closed = False

    def _begin(self) -> None:
        if not _FREE_READERS.acquire(blocking=False):
            return super()._begin()
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMESPEC.pack(READER_IDLE_SECONDS, 0))
            # A descriptor of its own, or it could read from another connection that has been given this one's number.
            twin = self._socket.dup()
            twin.setblocking(True)
            _READER_THREADS.submit(self._watch, twin)
            self._is_watched = True
        except (OSError, RuntimeError):
            _FREE_READERS.release()
            super()._begin()

    def _watch(self, twin: socket.socket) -> None:
        with suppress(RuntimeError):  # the loop has closed
            try:
                with twin, suppress(BlockingIOError):
                    while self._take(twin, 0):
                        if not self._is_announced:
                            self._is_announced = True
                            self._loop.call_soon_threadsafe(self._loop.call_later, _GATHER_SECONDS, self._hand_over)
            finally:
                _FREE_READERS.release()
            self._loop.call_soon_threadsafe(self._take_over)

    def _hand_over(self) -> None:
        self._is_announced = False
        self._has_unread.set()

    def _take_over(self) -> None:
        self._is_watched = False
        self._listen(len(self._unread) < _MAX_QUEUED_READS)
        self._has_unread.set()

    def _listen(self, wanted: bool) -> None:
        super()._listen(wanted and not self._is_watched and not self._is_closed)

    async def send(self, item: bytes) -> None:
        """The socket blocks, for the thread's sake."""
        self.sent_at, rest = time.perf_counter(), memoryview(item)
        while rest:
            try:
                rest = rest[self._socket.send(rest, _DO_NOT_WAIT) :]
            except BlockingIOError:
                await anyio.wait_writable(self._socket)

    def close(self) -> None:
        if self._is_watched and not self._is_closed:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # which wakes the thread
        self._is_closed = True
        super().close()


def _age_seconds(notes: list[tuple[int, int, bytes]]) -> float:
    """Zero where the kernel does not say."""
    for level, kind, value in notes:
        if (level, kind, len(value)) == (socket.SOL_SOCKET, _SO_TIMESTAMPNS, _TIMESPEC.size):
            seconds, nanoseconds = _TIMESPEC.unpack(value)
            return max(time.time_ns() - int(seconds * 10**9 + nanoseconds), 0) / 1e9
    return 0


class TimedConnection(httpcore.AsyncNetworkStream):
    """A TimedSocket as httpcore wants it. Its timeouts are not used, since each request has one deadline."""

    def __init__(self, timed: TimedSocket) -> None:
        self.timed = timed
        self._stream: ByteStream = timed
        self._head_bytes: int | None = 0  # None in a body

    def begin_body(self) -> None:
        self._head_bytes = None

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        # httpcore passes over any number of interim answers, so only this stops an endless run of them.
        if (room := MAX_HEADER_BYTES - (self._head_bytes or 0)) <= 0:
            raise LimitExceeded(f"the answer's headers are over {format_limit(MAX_HEADER_BYTES)}")
        try:
            data = await self._stream.receive(min(max_bytes, room))
        except anyio.EndOfStream:
            return b""
        except (OSError, anyio.BrokenResourceError) as error:
            raise httpcore.ReadError from error
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        return data

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._head_bytes = 0
        try:
            if buffer:
                await self._stream.send(buffer)
        except (OSError, anyio.BrokenResourceError) as error:
            raise httpcore.WriteError from error

    async def aclose(self) -> None:
        self.timed.close()

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> "TimedConnection":
        try:
            self._stream = await TLSStream.wrap(
                self.timed, ssl_context=ssl_context, hostname=server_hostname, standard_compatible=False
            )
        except (OSError, anyio.BrokenResourceError, anyio.EndOfStream) as error:
            self.timed.close()
            raise httpcore.ConnectError from error
        return self

    def get_extra_info(self, info: str) -> Any:
        return self.timed.is_readable if info == "is_readable" else None


async def connect(address: str, port: int, *, for_tokens: bool = False) -> TimedConnection:
    """To an IP address. Raises OSError."""
    opened = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        opened.setblocking(False)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if sys.platform == "linux":
            with suppress(OSError):  # a sandbox may not have it
                opened.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        await asyncio.get_running_loop().sock_connect(opened, (address, port))
    except BaseException:
        opened.close()
        raise
    return TimedConnection((ThreadReadSocket if for_tokens and sys.platform == "linux" else TimedSocket)(opened))
