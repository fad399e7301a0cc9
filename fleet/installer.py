"""The "Add node" commands, and the script that they fetch, which carries a gpulse-agent wheel of this server's code."""

import base64
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path

from django.conf import settings
from django.http import HttpRequest

import gpulse
from gpulse.common.version import gpulse_version

INSTALLER_PATH = "/api/v1/agent-installer"
_BUILD_TIMEOUT_SECONDS = 60


def server_url(request: HttpRequest) -> str:
    return settings.PUBLIC_URL or f"{request.scheme}://{request.get_host()}"


def run_command(server: str, token: str) -> str:
    """Return the command that runs the agent on a machine where it is already installed."""
    return f"GPULSE_TOKEN={token} gpulse agent --server {shlex.quote(server)}"


def install_command(server: str, token: str) -> str:
    """Return the command that installs and starts the agent on one machine."""
    # `echo` is a shell builtin, so the token never appears in a command line that other users can read.
    fetch = f'echo "Authorization: Bearer $GPULSE_TOKEN" | curl -fsS -H @- {shlex.quote(server + INSTALLER_PATH)}'
    # `sh` succeeds on empty input, so a failed download has to give it a script that fails.
    return f"export GPULSE_TOKEN={token}; ({fetch} || echo exit 2) | sh -s -- --server {shlex.quote(server)}"


def ssh_install_command(server: str, token: str) -> str:
    """Return the command that installs the agent on every host in hosts.txt, in parallel."""
    command = install_command(server, token)
    return f"for host in $(cat hosts.txt); do ssh \"$host\" sh <<'END' &\n{command}\nEND\ndone; wait"


def script() -> str:
    """Return install-agent.sh with the wheel embedded. It asks for the celery extra if agents are given a broker."""
    wheel_name, wheel = _build_agent_wheel()
    template = Path(__file__).with_name("install-agent.sh").read_text()
    return (
        template.replace("@WHEEL_NAME@", wheel_name)
        .replace("@EXTRAS@", "[celery]" if settings.AGENT_BROKER_URL else "")
        .replace("@WHEEL@\n", base64.encodebytes(wheel).decode())
    )


@cache
def _build_agent_wheel() -> tuple[str, bytes]:
    """Build gpulse-agent from the code that this server runs, and return the wheel's file name and content.

    The temporary project is laid out like an unpacked source distribution of packaging/agent. The build needs no
    network, and takes about a second.
    """
    package = Path(gpulse.__file__).parent
    project = package / "agent-project"  # where the server's wheel keeps packaging/agent
    if not project.is_dir():
        project = package.parent / "packaging" / "agent"
    with tempfile.TemporaryDirectory(prefix="gpulse-agent-") as directory:
        root = Path(directory)
        for name in ("pyproject.toml", "hatch_build.py"):
            shutil.copyfile(project / name, root / name)
        (root / "gpulse").symlink_to(package)
        (root / "PKG-INFO").write_text(f"Metadata-Version: 2.4\nName: gpulse-agent\nVersion: {gpulse_version()}\n")
        (root / "LICENSE").write_text(metadata.distribution("gpulse").read_text("licenses/LICENSE") or "")
        command = [sys.executable, "-P", "-m", "hatchling", "build", "--target", "wheel", "--directory", "dist"]
        build = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=_BUILD_TIMEOUT_SECONDS)
        if build.returncode:
            raise RuntimeError(f"building the gpulse-agent wheel failed:\n{build.stderr}")
        (wheel,) = (root / "dist").iterdir()
        return wheel.name, wheel.read_bytes()
