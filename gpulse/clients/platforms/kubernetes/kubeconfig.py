"""Reads a cluster's URL and credentials from one context of a kubeconfig file."""

import base64
import ssl
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from gpulse.clients.access import Access, tls_context
from gpulse.clients.http import one_line
from gpulse.clients.platforms.base import PlatformError
from gpulse.clients.platforms.kubernetes import plugins
from gpulse.clients.platforms.kubernetes.access import MAX_FILE_BYTES, ClusterAccess, as_ca, as_token, as_url, read_file
from gpulse.common.yaml_loading import YamlError, YamlLimits, load_documents
from gpulse.diagnosis.launch_files.documents import as_list, as_map, as_text

_YAML_LIMITS = YamlLimits(max_depth=40, max_nodes=200_000, max_characters=MAX_FILE_BYTES)
_UNSUPPORTED = {
    "insecure-skip-tls-verify": "gpulse always checks certificates, so give certificate-authority instead",
    "proxy-url": "gpulse connects directly",
    "auth-provider": "use an exec plugin or a service account's token",
    "username": "use a token or a client certificate",
    "as": "use the credentials of that user",
}


def from_kubeconfig(path: Path, context_name: str | None, now: datetime) -> ClusterAccess:
    """Return access to the context's cluster. Blocks while a credential plugin runs."""
    try:
        config = as_map(next(iter(load_documents(read_file(path, "the kubeconfig"), _YAML_LIMITS)), None))
    except YamlError as error:
        raise PlatformError(f"the kubeconfig is not valid: {error}") from None
    if not (name := context_name or as_text(config.get("current-context"))):
        raise PlatformError("the kubeconfig has no current-context: name one with `context`")
    context = _named(config, "context", name)
    cluster = _named(config, "cluster", as_text(context.get("cluster")))
    user = _named(config, "user", as_text(context["user"])) if context.get("user") else {}
    for setting, instead in _UNSUPPORTED.items():
        if cluster.get(setting) or user.get(setting):
            raise PlatformError(f"the kubeconfig sets {setting}, which is not supported: {instead}")

    url = as_url(as_text(cluster.get("server")), "the kubeconfig's server")
    ca = _pem(cluster, "certificate-authority", path.parent)
    ca = ca and as_ca(ca, "the kubeconfig's certificate-authority")
    token, certificate = _credentials(user, path.parent)
    if user.get("exec") and not (token or certificate):
        token, certificate = plugins.credentials(as_map(user["exec"]), path.parent, url, ca, now)
    try:
        tls_context(ca, certificate)
    except (ssl.SSLError, ValueError):
        raise PlatformError("the kubeconfig's client certificate and key are not a pair in plain PEM form") from None
    return ClusterAccess(
        url, Access(as_token(token, "the kubeconfig's token"), {}, ca, certificate), "kubeconfig's user"
    )


def _named(config: Mapping[str, Any], kind: str, name: str) -> Mapping[str, Any]:
    for entry in map(as_map, as_list(config.get(f"{kind}s"))):
        if as_text(entry.get("name")) == name:
            return as_map(entry.get(kind))
    raise PlatformError(f'the kubeconfig has no {kind} named "{one_line(name)}"')


def _credentials(user: Mapping[str, Any], directory: Path) -> tuple[str, str]:
    """Return the user's token, and client certificate with its key. Either may be empty."""
    file = as_text(user.get("tokenFile"))
    token = read_file(directory / file, "the kubeconfig's tokenFile") if file else as_text(user.get("token"))
    return token, "\n".join(
        filter(None, (_pem(user, name, directory) for name in ("client-certificate", "client-key")))
    )


def _pem(entry: Mapping[str, Any], name: str, directory: Path) -> str:
    if data := as_text(entry.get(f"{name}-data")):
        try:
            return base64.b64decode(data).decode()
        except ValueError:
            raise PlatformError(f"the kubeconfig's {name}-data is not PEM text in base64") from None
    file = as_text(entry.get(name))
    return read_file(directory / file, f"the kubeconfig's {name}") if file else ""
