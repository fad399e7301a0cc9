"""Puts the agent on a bare machine: one script that carries this server's own version of its code."""

import base64
import io
import re
import shlex
import tarfile
from functools import cache
from importlib import metadata
from pathlib import Path

from django.conf import settings
from django.http import HttpRequest

INSTALLER_PATH = "/api/v1/agent-installer"
_PACKAGES = ("gpulse",)
_SERVER_ONLY = re.compile(r"aiohttp|apprise|channels|dj|numpy|plotly|psycopg|uvicorn|websockets|whitenoise")


def server_url(request: HttpRequest) -> str:
    return settings.PUBLIC_URL or f"{request.scheme}://{request.get_host()}"


def run_command(server: str, token: str) -> str:
    return f"GPULSE_TOKEN={token} gpulse agent --server {shlex.quote(server)}"


def install_command(server: str, token: str) -> str:
    # `echo` is part of the shell, so the token is in no command line for other users of the machine to read.
    fetch = f'echo "Authorization: Bearer $GPULSE_TOKEN" | curl -fsS -H @- {shlex.quote(server + INSTALLER_PATH)}'
    # Given no script, `sh` would succeed.
    return f"export GPULSE_TOKEN={token}; ({fetch} || echo exit 2) | sh -s -- --server {shlex.quote(server)}"


def ssh_install_command(server: str, token: str) -> str:
    one = install_command(server, token)
    return f"for host in $(cat hosts.txt); do ssh \"$host\" sh <<'END' &\n{one}\nEND\ndone; wait"


@cache
def script() -> str:
    template = Path(__file__).with_name("install-agent.sh").read_text()
    return template.replace("@ARCHIVE@\n", base64.encodebytes(_archive()).decode())


def _archive() -> bytes:
    root = Path(__file__).parent.parent
    files = {
        str(path.relative_to(root)): path.read_bytes()
        for package in _PACKAGES
        for path in sorted((root / package).rglob("*.py"))
    }
    version = metadata.version("gpulse")
    files[f"gpulse-{version}.dist-info/METADATA"] = (
        f"Metadata-Version: 2.1\nName: gpulse\nVersion: {version}\n".encode()
    )
    files["requirements.txt"] = "".join(f"{line}\n" for line in _requirements()).encode()
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


def _requirements() -> list[str]:
    return [line for line in metadata.requires("gpulse") or [] if not _SERVER_ONLY.match(line)]
