"""Finds the URL and credentials of a cluster's API. Files are read again at every poll, because tokens rotate."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from gpulse.clients.access import Access, validate_ca, validate_header_value
from gpulse.clients.addresses import base_url
from gpulse.clients.platforms.base import PlatformError
from gpulse.common.text import decode_text

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
MAX_FILE_BYTES = 4 * 2**20


@dataclass(frozen=True)
class ClusterAccess:
    url: str
    access: Access
    credential: str  # names the credential in the message for a 401 or 403


def in_cluster(ca: str | None) -> ClusterAccess:
    """Return access to the cluster that gpulse runs in, through the pod's service account."""
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT") or "443"
    if not host:
        raise PlatformError("gpulse does not run in a Kubernetes pod: give a kubeconfig, or api_url with a token")
    url = as_url(f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}", "KUBERNETES_SERVICE_HOST")
    token = as_token(read_file(SERVICE_ACCOUNT / "token", "the service account's token"), "the service account's token")
    ca = ca or as_ca(read_file(SERVICE_ACCOUNT / "ca.crt", "the service account's CA"), "the service account's CA")
    return ClusterAccess(url, Access(token, ca=ca), "service account's token")


def read_file(path: Path, what: str) -> str:
    """Return a small file's text with normalised whitespace. `what` names the file in errors."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise PlatformError(f"{what} cannot be read: {getattr(error, 'strerror', 'bad path').lower()}") from None
    if len(data) > MAX_FILE_BYTES:
        raise PlatformError(f"{what} is over {MAX_FILE_BYTES // 2**20} MiB; is it the right file?")
    text = decode_text(data)
    if not text.strip():
        raise PlatformError(f"{what} is empty")
    return re.sub(r"\r\n?", "\n", text).replace("\u00a0", " ")


def as_url(text: str, what: str) -> str:
    try:
        return base_url(text if "://" in text else f"https://{text}", keep_path=True)
    except ValueError as error:
        raise PlatformError(f"{what} {error}") from None


def as_token(text: str, what: str) -> str:
    try:
        return validate_header_value(text.strip())
    except ValueError as error:
        raise PlatformError(f"{what} {error}") from None


def as_ca(text: str, what: str) -> str:
    try:
        return validate_ca(text)
    except ValueError as error:
        raise PlatformError(f"{what} {error}") from None
