"""A read-only client for the Docker Engine API.

Access to Docker's socket amounts to root, so this module can send only GET requests.
"""

import contextlib
import http.client
import json
import os
import socket
import threading
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlencode, urlsplit

DEFAULT_HOST = "unix:///var/run/docker.sock"
DEADLINE_SECONDS = 10
# A stream that is idle for this long is closed, because a dead peer looks exactly like a quiet one.
_IDLE_SECONDS = 120
_MAX_RESPONSE_BYTES = 8 * 1024 * 1024
_CHUNK_BYTES = 64 * 1024


class DockerError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def host_from_environment() -> str:
    return os.environ.get("DOCKER_HOST") or DEFAULT_HOST


def unix_time(nanoseconds: int) -> str:
    return f"{nanoseconds // 10**9}.{nanoseconds % 10**9:09}"


class DockerApi:
    """Sends requests without an API version in the path, so each daemon responds in its own version."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._sockets: set[socket.socket] = set()
        self._is_closed = False

    def get(self, path: str, query: Mapping[str, str] | None = None) -> Any:
        body = bytearray()
        for chunk in self.read(path, query or {}):
            body += chunk
            if len(body) > _MAX_RESPONSE_BYTES:
                raise DockerError("its response is too large")
        try:
            return json.loads(body)
        except (ValueError, RecursionError):
            raise DockerError("its response is not JSON") from None

    def read(self, path: str, query: Mapping[str, str], *, follow: bool = False) -> Iterator[bytes]:
        """Yield the response body in chunks.

        The deadline covers the whole response, or only its headers with `follow`. A stream ends after a long idle
        period.
        """
        is_late, is_streaming = threading.Event(), False
        try:
            with self._connected() as peer:
                timer = threading.Timer(DEADLINE_SECONDS, _expire, (peer, is_late))
                timer.daemon = True
                timer.start()
                try:
                    with _request(peer, f"{path}?{urlencode(query)}".rstrip("?")) as response:
                        if is_streaming := follow:
                            timer.cancel()
                        while chunk := response.read1(_CHUNK_BYTES):
                            yield chunk
                finally:
                    timer.cancel()
        except (OSError, http.client.HTTPException, ValueError) as error:
            if not is_late.is_set() and not (is_streaming and isinstance(error, TimeoutError)):
                raise DockerError(_describe(error)) from None
        if is_late.is_set():
            raise DockerError(f"it did not respond within {DEADLINE_SECONDS} s")

    def close(self) -> None:
        """Close every connection, which also wakes any thread that is reading."""
        self._is_closed = True
        for peer in list(self._sockets):
            _shut_down(peer)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[socket.socket]:
        address = urlsplit(self._host)
        if address.scheme == "unix":
            peer = socket.socket(socket.AF_UNIX)
        elif address.scheme == "tcp" and address.hostname and not os.environ.get("DOCKER_TLS_VERIFY"):
            peer = socket.create_connection((address.hostname, address.port or 2375), DEADLINE_SECONDS)
        else:
            raise DockerError("DOCKER_HOST must be unix://PATH, or tcp://HOST:PORT without TLS")
        self._sockets.add(peer)
        try:
            if self._is_closed:
                raise DockerError("the agent is stopping")
            if address.scheme == "unix":
                peer.settimeout(DEADLINE_SECONDS)
                peer.connect(self._host.removeprefix("unix://"))
            peer.settimeout(_IDLE_SECONDS)
            yield peer
        finally:
            self._sockets.discard(peer)
            peer.close()


def _request(peer: socket.socket, target: str) -> http.client.HTTPResponse:
    peer.sendall(f"GET {target} HTTP/1.1\r\nHost: docker\r\nConnection: close\r\n\r\n".encode())
    response = http.client.HTTPResponse(peer)
    response.begin()
    if response.status != 200:
        response.close()
        raise DockerError(f"it answered {response.status}", response.status)
    return response


def _expire(peer: socket.socket, is_late: threading.Event) -> None:
    is_late.set()
    _shut_down(peer)


def _shut_down(peer: socket.socket) -> None:
    with contextlib.suppress(OSError):
        peer.shutdown(socket.SHUT_RDWR)


def _describe(error: Exception) -> str:
    if isinstance(error, PermissionError):
        return "permission denied; the agent's user is not in the socket's group"
    if isinstance(error, OSError):
        return (error.strerror or str(error) or "the connection failed").lower()
    return "the connection was cut" if isinstance(error, http.client.IncompleteRead) else "its response is not HTTP"
