"""Validates and normalises the URLs that users type, and identifies the addresses that gpulse must not call."""

import ipaddress
import re
from functools import lru_cache
from urllib.parse import urlsplit

import httpx

_API_SUFFIX = re.compile(r"(/+v1(/(chat/completions|completions|embeddings|models))?)*/*$")
# Any request to these domains, even for the model list, can wake a worker that is billed by the second.
_BILLED_DOMAINS = ("runpod.ai", "runpod.io", "runpod.net")
# Cloud metadata services that lie outside the link-local ranges: Alibaba's, and AWS's and Google's over IPv6.
_METADATA_ADDRESSES = {ipaddress.ip_address(text) for text in ("100.100.100.200", "fd00:ec2::254", "fd20:ce::254")}

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address


def check_url(text: str) -> str:
    """Return `text` if it is an HTTP(S) URL, or raise ValueError.

    The error never repeats the URL, which may be a secret.
    """
    if len(text) > 2000 or not text.isprintable() or any(character.isspace() for character in text):
        raise ValueError("must be one URL of at most 2000 characters, with no spaces")
    try:
        parts = urlsplit(text)
        port = parts.port
        host = httpx.URL(text).raw_host.decode()
    except (ValueError, httpx.InvalidURL):
        raise ValueError("is not a valid URL: check its host and port") from None
    if parts.scheme not in ("http", "https") or not host:
        raise ValueError("must start with http:// or https:// and name a host")
    if port == 0 or not re.fullmatch(r"[\w.:-]+", host):
        raise ValueError("is not a valid URL: check its host and port")
    return text


def base_url(text: str, *, keep_path: bool = False) -> str:
    """Normalise a server's URL: `GPU-1:8000/v1/` becomes `http://gpu-1:8000`."""
    if len(text) > 500:
        raise ValueError("must be at most 500 characters")
    parts = urlsplit(check_url(text if "://" in text else f"http://{text}"))
    if parts.username is not None:
        raise ValueError("must not hold a user name or password: give the key as api_key")
    if parts.query:
        raise ValueError("must not have a query string")
    path = parts.path.rstrip("/") if keep_path else _API_SUFFIX.sub("", parts.path, count=1)
    return f"{parts.scheme}://{parts.netloc.lower()}{path}"


@lru_cache(maxsize=4096)
def host_and_port(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return (parts.hostname or "").rstrip("."), parts.port or (443 if parts.scheme == "https" else 80)


def url_for(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_billed(url: str) -> bool:
    """Return whether a request to this URL can wake a billed serverless worker."""
    host = "." + host_and_port(url)[0]
    return host.endswith(tuple(f".{domain}" for domain in _BILLED_DOMAINS))


@lru_cache(maxsize=4096)
def as_ip(host: str) -> IpAddress | None:
    """Parse an IP address, unwrapping an IPv4-mapped one. Return None for a host name."""
    try:
        address = ipaddress.ip_address(host.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = as_ip(host)
    return host == "localhost" or (address is not None and (address.is_loopback or address.is_unspecified))


def is_blocked_address(host: str) -> bool:
    """Return whether `host` is a link-local or cloud metadata IP address."""
    address = as_ip(host)
    return address is not None and (address.is_link_local or address in _METADATA_ADDRESSES)
