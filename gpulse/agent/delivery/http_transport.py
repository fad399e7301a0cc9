"""Sends enrolment requests and reports over HTTP(S), using only the standard library to keep the agent small."""

import base64
import contextlib
import http.client
import ipaddress
import json
import re
import socket
import ssl
import threading
import urllib.request
from collections.abc import Iterator
from typing import NamedTuple, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from pydantic import ValidationError

from gpulse.agent.errors import AgentError, MessageRejected, NodeNameConflict, TransportError, Unauthorized
from gpulse.protocol.envelope import ENROL_PATH, REPORT_PATH, Enrolment, EnrolRequest, Envelope, Receipt

R = TypeVar("R", Enrolment, Receipt)
_MAX_RESPONSE_BYTES = 64 * 1024
_PRINTABLE = re.compile(r"[!-~]+")
_ENROL_ERRORS: dict[int, type[TransportError]] = {401: Unauthorized, 403: Unauthorized, 409: NodeNameConflict}
_REPORT_ERRORS: dict[int, type[TransportError]] = {
    400: MessageRejected,
    413: MessageRejected,
    401: Unauthorized,
    409: NodeNameConflict,
}


class ServerResponse(NamedTuple):
    status: int
    body: bytes
    date: str | None


class HttpTransport:
    """A client for the gpulse server.

    It follows no redirects, because a redirect would send the token to a URL that the operator did not give.
    """

    def __init__(self, server_url: str, deadline_seconds: float = 10) -> None:
        self._server = _parse_server_url(server_url)
        self._deadline_seconds = deadline_seconds
        self._proxy = _proxy_for(self._server)
        self._tls = ssl.create_default_context() if self._server.scheme == "https" else None

    def enrol(self, token: str | None, request: EnrolRequest) -> Enrolment:
        if token and not _PRINTABLE.fullmatch(token):
            raise Unauthorized("it contains a space or another character that is not valid in a token")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        body = self._post(ENROL_PATH, request.model_dump_json(exclude_none=True), _ENROL_ERRORS, headers)
        return self._parse(Enrolment, body)

    def send(self, envelope: Envelope) -> None:
        self._post(REPORT_PATH, envelope.model_dump_json(), _REPORT_ERRORS, {})

    def request_receipt(self, envelope: Envelope) -> Receipt:
        return self._parse(Receipt, self._post(REPORT_PATH, envelope.model_dump_json(), _REPORT_ERRORS, {}))

    def health(self) -> ServerResponse:
        """Request `/healthz`.

        Connection errors are raised unwrapped, so that the caller can tell DNS from TLS failures.
        """
        return self._exchange(self._server.path.rstrip("/") + "/healthz", None, {})

    def _parse(self, kind: type[R], body: bytes) -> R:
        try:
            return kind.model_validate_json(body)
        except ValidationError:
            raise TransportError(f"{self._server.netloc} did not respond as a gpulse server does") from None

    def _post(self, path: str, body: str, errors: dict[int, type[TransportError]], headers: dict[str, str]) -> bytes:
        try:
            status, response_body, _ = self._exchange(self._server.path.rstrip("/") + path, body.encode(), headers)
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = " ".join(str(error).split())[:200] or type(error).__name__
            raise TransportError(f"cannot reach {self._server.netloc}: {reason}") from None
        if status != 200:
            raise errors.get(status, TransportError)(
                f"{self._server.netloc} answered {status}{_error_detail(status, response_body)}"
            )
        return response_body

    def _exchange(self, path: str, body: bytes | None, headers: dict[str, str]) -> ServerResponse:
        headers = {"Content-Type": "application/json", "User-Agent": "gpulse-agent", **headers}
        if self._proxy and not self._tls:
            path = f"http://{self._server.netloc}{path}"
            headers |= _proxy_headers(self._proxy)
        with contextlib.closing(self._connection()) as connection:
            connection.connect()
            with socket_deadline(connection.sock, self._deadline_seconds):
                # A server may refuse a large body and close the connection early. Its response can still be read.
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    connection.request("GET" if body is None else "POST", path, body, headers)
                with connection.getresponse() as response:
                    return ServerResponse(
                        response.status, response.read(_MAX_RESPONSE_BYTES), response.getheader("Date")
                    )

    def _connection(self) -> http.client.HTTPConnection:
        server = (self._server.hostname or "", self._server.port or (443 if self._tls else 80))
        host, port = (self._proxy.hostname or "", self._proxy.port or 80) if self._proxy else server
        if not self._tls:
            return http.client.HTTPConnection(host, port, timeout=self._deadline_seconds)
        connection = http.client.HTTPSConnection(host, port, timeout=self._deadline_seconds, context=self._tls)
        if self._proxy:
            connection.set_tunnel(*server, headers=_proxy_headers(self._proxy))
        return connection


def _parse_server_url(url: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        plain = _PRINTABLE.fullmatch(url) and "@" not in parts.netloc and not parts.query and not parts.fragment
        if plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    raise AgentError("the server URL must look like http://HOST:PORT or https://HOST, with no password or query")


def _proxy_for(server: SplitResult) -> SplitResult | None:
    proxy = urllib.request.getproxies().get(server.scheme)
    if not proxy or _is_loopback(server.hostname or "") or urllib.request.proxy_bypass(server.netloc):
        return None
    with contextlib.suppress(ValueError):
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if parts.scheme == "http" and parts.hostname and parts.port != 0:
            return parts
    raise AgentError(f"{server.scheme}_proxy must look like http://HOST:PORT")


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def _proxy_headers(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    credentials = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
    return {"Proxy-Authorization": f"Basic {base64.b64encode(credentials.encode()).decode()}"}


@contextlib.contextmanager
def socket_deadline(connection: socket.socket, seconds: float) -> Iterator[None]:
    """Raise TimeoutError if the block takes over `seconds` in total. A socket's own timeout restarts with each byte."""
    expired = threading.Event()
    timer = threading.Timer(seconds, _shut_down_socket, [connection, expired])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if expired.is_set():
            raise TimeoutError(f"no response within {seconds:g} s")


def _shut_down_socket(connection: socket.socket, expired: threading.Event) -> None:
    expired.set()
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # bypasses SSLSocket.shutdown, which is not thread-safe


def _error_detail(status: int, body: bytes) -> str:
    if 300 <= status < 400:
        return ": a redirect, which the agent does not follow; give it the final URL"
    try:
        return ": " + " ".join(str(json.loads(body)["detail"]).split())[:300]
    except (ValueError, KeyError, TypeError, RecursionError):
        return ""
