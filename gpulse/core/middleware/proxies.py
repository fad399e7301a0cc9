"""Takes a request's client address and scheme from X-Forwarded-* headers, if its peer is in GPULSE_TRUSTED_PROXIES."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from typing import Any

from gpulse.core.middleware.body_limit import Application, Receive, Send

Network = IPv4Network | IPv6Network
Scope = dict[str, Any]
# The ASGI scope's key for the headers of a request from a trusted proxy. Other requests do not have the key.
TRUSTED_HEADERS = "gpulse.vouched"


def with_trusted_proxies(proxies: Sequence[Network], application: Application) -> Application:
    async def forwarded(scope: Scope, receive: Receive, send: Send) -> None:
        await application(apply_forwarded_headers(scope, proxies), receive, send)

    return forwarded


def apply_forwarded_headers(scope: Scope, proxies: Sequence[Network]) -> Scope:
    """Return the scope with the original client's address and scheme, if the peer is a trusted proxy."""
    if not scope.get("client") or not _is_among(parse_address(scope["client"][0]), proxies):
        return scope
    # Underscores stay distinct from dashes. Django would confuse a client's `X_Name`, which a proxy passes through,
    # with the proxy's own `X-Name`.
    headers: dict[str, list[str]] = {}
    for name, value in scope["headers"]:
        headers.setdefault(name.decode("latin-1").lower(), []).append(value.decode(errors="replace").strip())
    scope = scope | {TRUSTED_HEADERS: headers}
    # Each proxy appends its peer. Read from the right, and stop at the first untrusted address, because that client
    # could have forged whatever comes before it.
    for hop in reversed(",".join(headers.get("x-forwarded-for", [])).split(",")):
        if (address := parse_address(hop)) is None:
            break
        scope["client"] = (str(address), 0)
        if not _is_among(address, proxies):
            break
    if ",".join(headers.get("x-forwarded-proto", [])).rpartition(",")[2].strip().lower() in ("https", "wss"):
        scope["scheme"] = "wss" if scope["type"] == "websocket" else "https"
    return scope


def parse_address(text: str) -> IPv4Address | IPv6Address | None:
    """Parse an IP address, ignoring the port that some proxies add. Return None if it is invalid."""
    text = text.strip()
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:
        text = text.partition(":")[0]
    try:
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _is_among(address: IPv4Address | IPv6Address | None, networks: Sequence[Network]) -> bool:
    return address is not None and any(address in network for network in networks)
