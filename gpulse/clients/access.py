"""What a request to one target carries and trusts."""

import os
import re
import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from gpulse.clients.addresses import host_and_port

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----([A-Za-z0-9+/=\s]+)-----END CERTIFICATE-----")
_MAX_CA_CHARACTERS = 400_000


@dataclass(frozen=True, repr=False)
class Access:
    api_key: str = ""  # sent as a bearer token
    headers: Mapping[str, str] = field(default_factory=dict)
    ca: str = ""  # PEM. If given, it alone is trusted
    certificate: str = ""  # PEM of a client certificate and its key
    queries: Mapping[str, str] = field(default_factory=dict)  # see `gpulse.clients.hidden_queries`

    @property
    def secrets(self) -> list[str]:
        """Short header values, such as a tenant's number, would be found everywhere."""
        words = [word for value in self.headers.values() for word in (value, *value.split())]
        for query in self.queries.values():
            words += [query, *(value for _, value in parse_qsl(query))]
        return [*filter(None, [self.api_key]), *(word for word in words if len(word) >= 8)]

    def without_keys(self) -> "Access":
        """For a plain HTTP address of an HTTPS server. A query that was written into that address is still sent."""
        return Access(queries=self.queries)


NO_ACCESS = Access()


class Destination(NamedTuple):
    """A server that a secret may be sent to, and who vouches for its identity."""

    scheme: str
    host: str
    port: int
    trusted_certificate: str  # empty for the system's CAs, and for plain HTTP


def destinations(urls: Iterable[str], ca: str | None = None) -> set[Destination]:
    """List each HTTPS address once for each certificate in `ca`, so that trusting one more is a new destination."""
    certificates = _CERTIFICATE.findall(ca or "") or [""]
    origins = {(urlsplit(url).scheme, *host_and_port(url)) for url in urls}
    return {
        Destination(scheme, host, port, certificate)
        for scheme, host, port in origins
        for certificate in (certificates if scheme == "https" else [""])
    }


@lru_cache(maxsize=64)
def tls_context(ca: str = "", certificate: str = "") -> ssl.SSLContext:
    """Shared, because building one reads every certificate of the system."""
    context = ssl.create_default_context(cadata=ca or None)
    if ca:
        # A private CA is often an intermediate, or lacks the extensions that strict checking asks for.
        context.verify_flags = (context.verify_flags | ssl.VERIFY_X509_PARTIAL_CHAIN) & ~ssl.VERIFY_X509_STRICT
    if certificate:
        # `ssl` takes a key only from a file, and this one never touches a disk.
        with os.fdopen(os.memfd_create("certificate"), "w") as file:
            file.write(certificate)
            file.flush()
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password=lambda: "")
    return context


def validate_ca(text: str) -> str:
    """Only the certificates in it, however its lines were joined or indented. A key pasted with them is dropped."""
    bodies = ["".join(body.split()) for body in _CERTIFICATE.findall(text.replace("\\n", "\n"))]
    lines = ("\n".join(body[start : start + 64] for start in range(0, len(body), 64)) for body in bodies)
    pem = "\n".join(f"-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----" for body in lines)
    try:
        if not pem or len(pem) > _MAX_CA_CHARACTERS:
            raise ssl.SSLError
        tls_context(pem)
    except ssl.SSLError:
        raise ValueError("must be a certificate in PEM form, from its BEGIN CERTIFICATE line to its END") from None
    return pem


def validate_header_value(value: str) -> str:
    if len(value) > 16_000 or not (value.isascii() and value.isprintable()):
        raise ValueError("must be one line of plain ASCII text")
    return value
