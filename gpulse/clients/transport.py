"""Sends httpx's requests by HTTP/1.1, over sockets that the caller opens and so can check the address of.

httpx's own transport takes no such sockets, and its pool, locks and tracing cost more than the rest of a health check.
"""

import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

import anyio
import h11
import httpx
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from gpulse.clients.limits import MAX_HEADER_BYTES, LimitExceeded, format_limit
from gpulse.clients.sockets import READ_BYTES, TimedSocket

CONNECTION_ERRORS = (OSError, h11.ProtocolError, anyio.BrokenResourceError, anyio.EndOfStream)
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Connection:
    """One connection, with the status and headers of its current response. Iterate over it to read the body."""

    status: int
    headers: dict[str, str]  # by lower-case name

    def __init__(self, socket: TimedSocket, stream: ByteStream, origin: tuple[str, str, int]) -> None:
        self.socket = socket
        self.origin = origin
        self.is_idle = False
        self._stream = stream  # the socket, or TLS over it
        self._http = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEADER_BYTES)

    async def send(self, request: httpx.Request) -> None:
        """Send the request, and return as soon as the response's headers have arrived."""
        head = h11.Request(method=request.method, target=request.url.raw_path, headers=request.headers.raw)
        body = [h11.Data(request.content)] if request.content else []
        message = b"".join(self._http.send(event) or b"" for event in (head, *body, h11.EndOfMessage()))
        with suppress(OSError, anyio.BrokenResourceError):  # a server may respond and close before it has read it all
            await self._stream.send(message)
        room = MAX_HEADER_BYTES  # this also counts 1xx responses, which a server could send without end
        while not isinstance(event := self._http.next_event(), h11.Response):
            if event is h11.NEED_DATA:
                if room <= 0:
                    raise LimitExceeded(f"the response's headers are over {format_limit(MAX_HEADER_BYTES)}")
                room -= await self._receive(room)
        self.status, self.headers = event.status_code, dict(httpx.Headers(list(event.headers)).items())

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (event := self._http.next_event()) is h11.NEED_DATA or type(event) is h11.Data:
            if type(event) is h11.Data:
                yield bytes(event.data)
            else:
                await self._receive(READ_BYTES)

    async def _receive(self, max_bytes: int) -> int:
        try:
            data = await self._stream.receive(max_bytes)
        except anyio.EndOfStream:
            data = b""
        self._http.receive_data(data)
        return len(data)

    def end_response(self) -> None:
        """Make the connection idle if it can take another request, and otherwise close it."""
        if self._http.our_state is self._http.their_state is h11.DONE and not self._http.trailing_data[0]:
            self._http.start_next_cycle()
            self.is_idle, self.socket.batch_seconds = True, 0
        else:
            self.socket.close()


class Transport:
    """Reuses an idle connection, or else opens another. It raises CONNECTION_ERRORS, and has no timeouts."""

    def __init__(self, connect: Callable[[str, int], Awaitable[TimedSocket]], tls: ssl.SSLContext) -> None:
        self._connect = connect
        self._tls = tls
        self._connections: list[Connection] = []

    async def send(self, request: httpx.Request) -> Connection:
        url = request.url
        if url.scheme not in _DEFAULT_PORTS:
            raise httpx.UnsupportedProtocol("the URL is not an HTTP(S) one")
        origin = (url.scheme, url.raw_host.decode(), url.port or _DEFAULT_PORTS[url.scheme])
        idle = self._take_idle(origin)
        connection = idle or await self._open(origin)
        try:
            await connection.send(request)
        except BaseException as error:
            connection.socket.close()
            # A server may close an idle connection at any moment. Only a GET is safe to send twice.
            if not (idle and request.method == "GET" and isinstance(error, CONNECTION_ERRORS)):
                raise
        else:
            return connection
        return await self.send(request)

    def _take_idle(self, origin: tuple[str, str, int]) -> Connection | None:
        for connection in self._connections:
            # An idle connection with something to read has been closed by the server.
            if connection.is_idle and connection.origin == origin and not connection.socket.is_readable:
                connection.is_idle = False
                return connection
        return None

    async def _open(self, origin: tuple[str, str, int]) -> Connection:
        scheme, host, port = origin
        stream: ByteStream
        stream = socket = await self._connect(host, port)
        if scheme == "https":
            try:
                stream = await TLSStream.wrap(socket, ssl_context=self._tls, hostname=host, standard_compatible=False)
            except BaseException:
                socket.close()
                raise
        self._connections.append(Connection(socket, stream, origin))
        return self._connections[-1]

    def close(self) -> None:
        for connection in self._connections:
            connection.socket.close()
