"""Runs a kubeconfig's credential plugin, such as `aws eks get-token`. Credentials are cached only in memory."""

import base64
import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from pydantic import AwareDatetime, ValidationError

from gpulse.clients.http import one_line, parse_object
from gpulse.clients.platforms.base import PlatformError
from gpulse.clients.platforms.kubernetes.objects import ApiObject
from gpulse.diagnosis.launch_files.documents import as_list, as_text, as_variables
from gpulse.diagnosis.logs.allow_list import filter_message

DEADLINE_SECONDS = 20
_DEFAULT_LIFETIME = timedelta(minutes=10)
_RENEWAL_MARGIN = timedelta(minutes=1)
_RETRY_INTERVAL = timedelta(seconds=30)


class _ExecCredential(ApiObject):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: AwareDatetime | None = None


@dataclass(repr=False)
class _CachedCredential:
    url: str
    at: datetime
    until: datetime
    token: str = ""
    certificate: str = ""
    error: str = ""


_cache: dict[str, _CachedCredential] = {}


def credentials(plugin: Mapping[str, Any], directory: Path, url: str, ca: str, now: datetime) -> tuple[str, str]:
    """Return a token, and a client certificate with its key. Either may be empty."""
    key = json.dumps([plugin, str(directory), url])
    result = _cache.get(key)
    if result is None or now >= result.until:
        try:
            issued = _parse_credential(_run(plugin, directory, url, ca))
        except PlatformError as error:
            result = _CachedCredential(url, now, now + _RETRY_INTERVAL, error=str(error))
        else:
            until = (
                issued.expiration_timestamp - _RENEWAL_MARGIN
                if issued.expiration_timestamp
                else now + _DEFAULT_LIFETIME
            )
            pair = f"{issued.client_certificate_data}\n{issued.client_key_data}".strip()
            result = _CachedCredential(url, now, until, issued.token, pair)
        _cache[key] = result
    if result.error:
        raise PlatformError(result.error)
    return result.token, result.certificate


def expire_credentials(url: str) -> None:
    """Expire a cluster's cached credentials early, after the cluster has rejected them."""
    for result in list(_cache.values()):
        if result.url == url:
            result.until = min(result.until, result.at + _RETRY_INTERVAL)


def _environment(plugin: Mapping[str, Any], url: str, ca: str) -> dict[str, str]:
    spec: dict[str, object] = {"interactive": False}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = {"server": url, "certificate-authority-data": base64.b64encode(ca.encode()).decode()}
    request = {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential", "spec": spec}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GPULSE_")}
    return inherited | as_variables(plugin.get("env")) | {"KUBERNETES_EXEC_INFO": json.dumps(request)}


def _run(plugin: Mapping[str, Any], directory: Path, url: str, ca: str) -> str:
    command = as_text(plugin.get("command"))
    what = f"the kubeconfig's plugin {one_line(Path(command).name)}"
    if plugin.get("interactiveMode") == "Always":
        raise PlatformError(f"{what} needs a terminal: use a service account's token")
    argv = [str(directory / command) if "/" in command else command, *map(as_text, as_list(plugin.get("args")))]
    try:
        process = subprocess.Popen(
            argv,
            env=_environment(plugin, url, ca),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except (OSError, ValueError):
        raise PlatformError(f"{what} cannot be run: install it where gpulse runs") from None
    with process:
        try:
            output, stderr = process.communicate(timeout=DEADLINE_SECONDS)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise PlatformError(f"{what} did not finish within {DEADLINE_SECONDS:g} s") from None
    if process.returncode:
        last = filter_message(one_line(stderr.decode(errors="replace").strip().rpartition("\n")[2]))
        raise PlatformError(f"{what} exited with status {process.returncode}{last and ': '}{last}")
    return output.decode(errors="replace")


def _parse_credential(output: str) -> _ExecCredential:
    with contextlib.suppress(ValidationError):
        issued = _ExecCredential.model_validate(parse_object(output).get("status"))
        if issued.token or issued.client_certificate_data:
            return issued
    raise PlatformError("the kubeconfig's plugin printed no credential")
