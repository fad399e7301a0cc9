"""What a reverse proxy says of a request: whose it is, and how it came. Only GPULSE_TRUSTED_PROXIES are believed."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from typing import Any

from gpulse.core.middleware.body_limit import Application, Receive, Send

Network = IPv4Network | IPv6Network
Scope = dict[str, Any]
# The scope's key for the headers of a request that a trusted proxy passed on. Any other request has none.
TRUSTED_HEADERS = "gpulse.vouched"


def with_trusted_proxies(proxies: Sequence[Network], application: Application) -> Application:
    async def unwrapped(scope: Scope, receive: Receive, send: Send) -> None:
        await application(apply_forwarded_headers(scope, proxies), receive, send)

    return unwrapped


def apply_forwarded_headers(scope: Scope, proxies: Sequence[Network]) -> Scope:
    """The request with its sender's own address and scheme."""
    if not scope.get("client") or not _is_among(parse_address(scope["client"][0]), proxies):
        return scope
    # Names stay as they were spelt. Django would take `X_Name`, which a proxy lets through, for its `X-Name`.
    headers: dict[str, list[str]] = {}
    for name, value in scope["headers"]:
        headers.setdefault(name.decode("latin-1").lower(), []).append(value.decode(errors="replace").strip())
    scope = scope | {TRUSTED_HEADERS: headers}
    # Each proxy adds its peer at the end, so whatever is left of the first stranger is that stranger's own claim.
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
    """Some proxies add the port."""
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
