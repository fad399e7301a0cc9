"""Sockets that record when bytes were sent and when they arrived, even if this process reads them late.

Arrival times come from the kernel. Reading the clock in Python would count every wait for the GIL as server latency.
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

_SO_TIMESTAMPNS = 35  # a Linux option that the `socket` module has no constant for
_TIMESPEC = struct.Struct("ll")
_READ_BYTES = 64 * 1024
_MAX_QUEUED_READS = 16  # beyond this, reading pauses and TCP backpressure slows the sender
_DO_NOT_WAIT = getattr(socket, "MSG_DONTWAIT", 0)
MAX_READER_THREADS = 32
READER_IDLE_SECONDS = 2
_GATHER_SECONDS = 0.05  # how long reads are batched for the event loop; each is already timestamped
_READER_THREADS = ThreadPoolExecutor(MAX_READER_THREADS, "stream")
_FREE_READERS = threading.Semaphore(MAX_READER_THREADS)


class TimedSocket(ByteStream):
    """A socket that timestamps each read.

    It reads as soon as data arrives, because the kernel merges unread packets and keeps only the last timestamp.
    """

    def __init__(self, connected: socket.socket) -> None:
        self.sent_at = self.arrived_at = time.perf_counter()  # the times of the last `send` and the last `receive`
        self._socket = connected
        self._loop = asyncio.get_running_loop()
        self._unread: deque[tuple[bytes | OSError, float]] = deque()
        self._has_unread = asyncio.Event()
        self._is_listening = False
        self._start_reading()

    def _start_reading(self) -> None:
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
            self._listen(self._queue_read(self._socket, _DO_NOT_WAIT))
            self._has_unread.set()

    def _queue_read(self, source: socket.socket, flags: int) -> bool:
        """Queue one read with its arrival time, and return whether to keep reading.

        Raises BlockingIOError if no data has arrived.
        """
        data: bytes | OSError
        try:
            data, ancillary, _, _ = source.recvmsg(_READ_BYTES, socket.CMSG_SPACE(_TIMESPEC.size), flags)
        except BlockingIOError:
            raise
        except OSError as error:
            data, ancillary = error, []
        # Kernel timestamps use the wall clock, which can jump, so never let an arrival time precede the request.
        self._unread.append((data, max(time.perf_counter() - _age_seconds(ancillary), self.sent_at)))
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
    """A TimedSocket for token streams, read by a dedicated thread.

    A busy event loop would read several tokens at once, and give the first the arrival time of the last. A thread that
    is blocked in `recvmsg` needs no GIL. The event loop does the reading if no thread is free, or once the stream has
    been idle for READER_IDLE_SECONDS.
    """

    _has_thread = _is_wakeup_scheduled = _is_closed = False

    def _start_reading(self) -> None:
        if not _FREE_READERS.acquire(blocking=False):
            return super()._start_reading()
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMESPEC.pack(READER_IDLE_SECONDS, 0))
            # Give the thread a duplicate file descriptor. Once the original is closed, another connection may reuse its
            # number.
            duplicate = self._socket.dup()
            duplicate.setblocking(True)
            _READER_THREADS.submit(self._read_in_thread, duplicate)
            self._has_thread = True
        except (OSError, RuntimeError):
            _FREE_READERS.release()
            super()._start_reading()

    def _read_in_thread(self, duplicate: socket.socket) -> None:
        with suppress(RuntimeError):  # the loop has closed
            try:
                with duplicate, suppress(BlockingIOError):
                    while self._queue_read(duplicate, 0):
                        if not self._is_wakeup_scheduled:
                            self._is_wakeup_scheduled = True
                            self._loop.call_soon_threadsafe(self._loop.call_later, _GATHER_SECONDS, self._wake_receiver)
            finally:
                _FREE_READERS.release()
            self._loop.call_soon_threadsafe(self._resume_on_loop)

    def _wake_receiver(self) -> None:
        self._is_wakeup_scheduled = False
        self._has_unread.set()

    def _resume_on_loop(self) -> None:
        self._has_thread = False
        self._listen(len(self._unread) < _MAX_QUEUED_READS)
        self._has_unread.set()

    def _listen(self, wanted: bool) -> None:
        super()._listen(wanted and not self._has_thread and not self._is_closed)

    async def send(self, item: bytes) -> None:
        """Send with MSG_DONTWAIT, because the socket is in blocking mode for the reader thread."""
        self.sent_at, rest = time.perf_counter(), memoryview(item)
        while rest:
            try:
                rest = rest[self._socket.send(rest, _DO_NOT_WAIT) :]
            except BlockingIOError:
                await anyio.wait_writable(self._socket)

    def close(self) -> None:
        if self._has_thread and not self._is_closed:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # wakes the reader thread
        self._is_closed = True
        super().close()


def _age_seconds(ancillary: list[tuple[int, int, bytes]]) -> float:
    """Return how long ago the kernel received the data, or 0 if it gave no timestamp."""
    for level, kind, value in ancillary:
        if (level, kind, len(value)) == (socket.SOL_SOCKET, _SO_TIMESTAMPNS, _TIMESPEC.size):
            seconds, nanoseconds = _TIMESPEC.unpack(value)
            return max(time.time_ns() - int(seconds * 10**9 + nanoseconds), 0) / 1e9
    return 0


class TimedConnection(httpcore.AsyncNetworkStream):
    """Adapts a TimedSocket to httpcore. The timeout arguments are ignored: each request has one deadline."""

    def __init__(self, timed: TimedSocket) -> None:
        self.timed = timed
        self._stream: ByteStream = timed
        self._head_bytes: int | None = 0  # None while the body is being read

    def begin_body(self) -> None:
        self._head_bytes = None

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        # httpcore skips any number of 1xx responses, so only this limit stops an endless series of them.
        if (room := MAX_HEADER_BYTES - (self._head_bytes or 0)) <= 0:
            raise LimitExceeded(f"the response's headers are over {format_limit(MAX_HEADER_BYTES)}")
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
    return TimedConnection((ThreadReadSocket if for_tokens and sys.platform == "linux" else TimedSocket)(opened))
