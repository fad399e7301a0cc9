"""Opens the benchmark's aiohttp session. Like `gpulse.clients.http`, it refuses blocked addresses and uses no proxy."""

import contextlib
import errno
import os
import socket
import time
from types import SimpleNamespace

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult

from gpulse.clients import http
from gpulse.clients.access import Access, tls_context
from gpulse.clients.addresses import is_blocked_address

# How long an idle connection is kept. It is below the idle limit of common servers, so that no request is written to a
# connection that the server is closing.
_KEEP_ALIVE_SECONDS = 1.5
_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.EADDRNOTAVAIL)
_BLOCKED = "gpulse does not call link-local or cloud metadata addresses"


class _Resolver(AbstractResolver):
    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=socket.AF_INET6 if ":" in address else socket.AF_INET,
                proto=0,
                flags=socket.AI_NUMERICHOST,
            )
            for address in sorted(await http.resolve(host, port), key=lambda address: ":" in address)
        ]

    async def close(self) -> None:
        """Do nothing: this resolver holds no resources."""


def guarded_socket(address_info: aiohttp.AddrInfoType) -> socket.socket:
    """Create a socket unless the address is blocked. aiohttp calls this for resolved and literal IPs alike."""
    family, kind, protocol, _, (host, *_) = address_info
    with contextlib.suppress(OSError):
        host = socket.inet_ntoa(socket.inet_aton(host))  # a plain integer is also a valid IPv4 address
    if is_blocked_address(host):
        raise OSError(None, _BLOCKED)
    return socket.socket(family, kind, protocol)


async def _record_send_time(_session: aiohttp.ClientSession, context: SimpleNamespace, _details: object) -> None:
    if context.trace_request_ctx:
        context.trace_request_ctx["record"].sent_at = time.perf_counter()


def open_session(access: Access, *, is_tls: bool, insecure: bool) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(
        limit=0,
        keepalive_timeout=_KEEP_ALIVE_SECONDS,
        resolver=_Resolver(),
        socket_factory=guarded_socket,
        ssl=tls_context(access.ca, access.certificate) if is_tls and not insecure else not insecure,
    )
    trace = aiohttp.TraceConfig()
    trace.on_request_chunk_sent.append(_record_send_time)
    # Ask for no compression, because a compressor may buffer tokens.
    headers = {"User-Agent": "gpulse", "Accept-Encoding": "identity", "Content-Type": "application/json"}
    if access.api_key:
        headers["Authorization"] = f"Bearer {access.api_key}"
    given = {name.lower() for name in access.headers}
    return aiohttp.ClientSession(
        connector=connector,
        headers={name: value for name, value in headers.items() if name.lower() not in given} | dict(access.headers),
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),  # a load balancer's cookie would pin all requests to one replica
        auto_decompress=False,
        trace_configs=[trace],
    )


def is_out_of_sockets(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in _OUT_OF_SOCKETS


def describe_network_error(error: Exception) -> str:
    """Describe an error without the URL, which may be a secret."""
    match error:
        case aiohttp.ClientConnectorDNSError() if not is_out_of_sockets(error):
            return "the host name does not resolve"
        case aiohttp.ClientConnectorCertificateError():
            return f"TLS failed: {getattr(error.certificate_error, 'verify_message', 'a bad certificate')}"
        case aiohttp.ClientSSLError():
            return "TLS failed: does the server speak plain HTTP?"
        case aiohttp.ClientConnectorError() if _BLOCKED in str(error.os_error):
            return _BLOCKED
        case OSError(errno=int(number)) if number > 0:
            where = "this machine ran out of sockets" if is_out_of_sockets(error) else "the connection failed"
            return f"{where}: {os.strerror(number).lower()}"
        case aiohttp.ClientConnectorError():
            return "no connection could be made"
        case aiohttp.ClientResponseError():
            return "the response was not HTTP"
        case aiohttp.InvalidURL() | UnicodeError():
            return "the URL is not valid"
    return "the connection closed before the response was complete"
