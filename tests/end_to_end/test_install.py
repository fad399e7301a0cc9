"""Both distributions, installed the ways that users install them and run far from the checkout."""

import base64
import io
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support.installation import Installation
from tests.support.nvml import FakeNvml, default_uuid
from tests.support.services import require_program

ROOT = Path(__file__).parents[2]
VERSION = "9.8.7"  # the clone's, so that the test environment's own gpulse cannot stand in for it
MAX_AGENT_BYTES = 30_000_000
IMPORT_EVERY_AGENT_MODULE = """
import importlib, pkgutil, sys
for package in ("agent", "clients", "common", "diagnosis", "protocol"):
    path = importlib.import_module(f"gpulse.{package}").__path__
    for module in pkgutil.walk_packages(path, f"gpulse.{package}."):
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            is_for_the_server = error.name == "numpy" and module.name.startswith("gpulse.clients.prometheus.")
            assert is_for_the_server or error.name in ("celery", "kombu", "redis"), f"{module.name} needs {error.name}"
import gpulse.cli.main
assert "rich" not in sys.modules
"""
pytestmark = pytest.mark.timeout(600)


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def clone(tmp_path):
    """A repository that holds the working tree as it is now, under another version number."""
    git, directory = require_program("git", package="git"), tmp_path / "a clone"
    shutil.copytree(ROOT, directory, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist", "tests"))
    project = directory / "pyproject.toml"
    project.write_text(re.sub(r"(?m)^version = .*", f'version = "{VERSION}"', project.read_text()))
    run(git, "init", "-q", cwd=directory)
    run(git, "add", ".", cwd=directory)
    identity = ["-c", "user.name=tests", "-c", "user.email=tests@example.invalid", "-c", "commit.gpgsign=false"]
    run(git, *identity, "commit", "-qm", "Snapshot", cwd=directory)
    return directory


def install(clone, subdirectory, source, venv):
    """Return the `gpulse` command of a new virtual environment. A wheel is built from the source distribution."""
    uv = find_uv_bin()
    requirement = f"git+{clone.as_uri()}" + (f"#subdirectory={subdirectory}" if subdirectory else "")
    if source == "wheel":
        run(uv, "build", "--out-dir", f"{venv}-dist", cwd=clone / subdirectory)
        [requirement] = Path(f"{venv}-dist").glob("*.whl")
    run(uv, "venv", "--python", sys.executable, venv, cwd=venv.parent)
    run(uv, "pip", "install", "--python", venv, requirement, cwd=venv.parent)
    return venv / "bin" / "gpulse"


def installation(command, directory):
    """Its working directory has packages named like ours, which must not be imported."""
    for name in ("gpulse", "fleet"):
        (directory / name).mkdir(parents=True)
        (directory / name / "__init__.py").write_text("raise SystemExit('the wrong package')")
    gpulse = Installation(directory, [command])
    gpulse.env.pop("PYTHONDONTWRITEBYTECODE", None)
    gpulse.env |= FakeNvml(directory / "nvml").env
    return gpulse


def bytes_without_bytecode(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and not path.is_symlink())
    return sum(path.stat().st_size for path in files if path.suffix != ".pyc")


def check_pages(server, node):
    files = set(re.findall(r'"(/static/[^"]+)"', server.request("GET", f"/nodes/{node}").text))
    assert {"live.js", "plotly.min.js"} <= {path.rpartition("/")[2] for path in files}
    assert {server.request("GET", path).status_code for path in files} == {200}


def check_agent_commands(agent, server):
    assert agent.call("--version").stdout == f"gpulse {VERSION}\n"
    (agent.folder / "engine.log").write_text("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n")
    assert "Root cause" in agent.call("diagnose", "engine.log").stdout
    assert "no memory figure" in agent.call("memory", "engine.log").stderr
    assert "--model" in agent.call("fit", "--gpu", "H100").stderr
    assert '"side": "node"' in agent.call("doctor", "node", "--json", "--server", server.url).stdout
    assert "gpu-1" in agent.call("status", "--server", server.url, env={"GPULSE_TOKEN": server._token}).stdout
    for command in ("verdict", "explain"):
        unknown = agent.call(command, "chat", "--server", server.url, env={"GPULSE_TOKEN": server._token})
        assert "no endpoint" in unknown.stderr, unknown.stderr
    for command, advice in (("export", "where the server is installed"), ("bench", "the extra `bench`")):
        refused = agent.call(command)
        assert (refused.returncode, advice in refused.stderr) == (2, True), refused.stderr


def check_extras(venv):
    """Add the extras one at a time. kombu imports its Redis transport only when the agent first sends."""
    extras = tomllib.loads((ROOT / "packaging/agent/pyproject.toml").read_text())["project"]["optional-dependencies"]
    for extra, modules in (
        ("celery", "gpulse.agent.delivery.celery_transport, kombu.transport.redis"),
        ("bench", "gpulse.bench.run, gpulse.bench.sweep"),
    ):
        run(find_uv_bin(), "pip", "install", "--python", venv, *extras[extra], cwd=venv)
        run(venv / "bin/python", "-c", f"import {modules}", cwd=venv)


def check_add_node(server, home):
    """Run the installer with the real pip, as on a machine without systemd."""
    (home / "bin").mkdir(parents=True)
    (home / "bin/systemctl").symlink_to(shutil.which("false"))
    (home / "bin/python3").symlink_to(Path(sys.executable).resolve())
    env = {name: value for name, value in server.env.items() if not name.startswith(("GPULSE_", "XDG_"))} | {
        "HOME": str(home),
        "PATH": f"{home / 'bin'}:{os.defpath}",
        "PIP_LOG": str(home / "pip.log"),
        "PIP_COMPILE": "no",
        "GPULSE_TOKEN": server.token("agent"),
    }
    script = server.request("GET", "/api/v1/agent-installer").text
    command = ["sh", "-s", "--", "--server", server.url, "--name", "added", "--interval", "1"]
    result = subprocess.run(command, input=script, env=env, cwd=home, capture_output=True, text=True)
    assert "Enrolled as added" in result.stdout, result.stderr
    [installed] = home.glob(".local/share/gpulse-agent/*")
    server.callback(os.kill, int((installed / "pid").read_text()), signal.SIGKILL)
    server.wait_for_item("nodes", name="added", agent_version=VERSION)
    assert bytes_without_bytecode(installed) <= MAX_AGENT_BYTES
    assert not re.findall(r"search for versions of (gpulse\S*)", (home / "pip.log").read_text())


def wheel_in_installer(server):
    script = server.request("GET", "/api/v1/agent-installer").text
    return zipfile.ZipFile(io.BytesIO(base64.b64decode(script.split("END-OF-WHEEL")[1].removeprefix("'"))))


@pytest.mark.parametrize("source", [pytest.param("wheel", marks=pytest.mark.real), "git"])
def test_an_agent_from_the_small_distribution_reports_to_an_installed_server(clone, tmp_path, source, cleanup):
    server = cleanup(installation(install(clone, "", source, tmp_path / "server-venv"), tmp_path / "server"))
    venv = tmp_path / "agent-venv"
    agent = cleanup(installation(install(clone, "packaging/agent", source, venv), tmp_path / "node"))
    shutil.rmtree(clone)
    assert bytes_without_bytecode(venv) <= MAX_AGENT_BYTES
    assert not list(tmp_path.glob("server-venv/lib/*/site-packages/gpulse_agent*"))

    server.serve("up", "--no-agent")
    process = agent.start("agent", "--server", server.url, "--token", server.token("agent"), "--name", "gpu-1")
    server.wait_for_item("nodes", name="gpu-1", agent_version=VERSION)
    server.wait_for_item("gpus", uuid=default_uuid(0))
    check_pages(server, "gpu-1")

    [packages] = venv.glob("lib/*/site-packages")
    files = (path for suffix in ("py", "txt") for path in packages.glob(f"gpulse/**/*.{suffix}"))
    sources = {str(path.relative_to(packages)) for path in files}
    assert {name for name in wheel_in_installer(server).namelist() if name.startswith("gpulse/")} == sources
    if source == "git":
        run(venv / "bin/python", "-c", IMPORT_EVERY_AGENT_MODULE, cwd=venv)
        check_agent_commands(agent, server)
        check_extras(venv)
    else:
        process.terminate()
        check_add_node(server, tmp_path / "home")


def test_the_run_script_sets_up_a_fresh_clone_and_keeps_standard_output_clean(clone, tmp_path):
    with installation(clone / "run", tmp_path / "elsewhere") as gpulse:
        assert re.fullmatch(r"gpulse_\S+\n", gpulse.call("token", "create", "first", "--role", "viewer").stdout)
        gpulse.serve("up")
        check_pages(gpulse, gpulse.wait_for_item("gpus", uuid=default_uuid(0))["node"])
        assert f"gpulse_agent-{VERSION}.dist-info/METADATA" in wheel_in_installer(gpulse).namelist()
