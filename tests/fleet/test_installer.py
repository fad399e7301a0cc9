"""The "Add node" script on a machine whose systemctl is a stand-in, and whose units go to a temporary root."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fleet import installer
from gpulse.agent.run import default_name
from gpulse.common.version import gpulse_version
from gpulse.core.models import Role
from tests.agent.stub_server import TOKEN, StubServer
from tests.support.nvml import FakeNvml
from tests.support.services import free_port, require_program, wait_for

# It keeps which units are enabled, and runs a unit's ExecStart in an empty environment, as systemd would.
SYSTEMCTL = """
import json, os, pathlib, re, shlex, subprocess, sys
root, words = pathlib.Path(os.environ["MACHINE"]), [word for word in sys.argv[1:] if not word.startswith("-")]
manager = "user" if "--user" in sys.argv else "system"
if not (root / f"has-{manager}-manager").exists():
    sys.exit("Failed to connect to bus")
verb, unit = words[0], words[-1]
if verb == "show":
    print("Version=252")
if verb == "enable":
    (root / "enabled").write_text(f"{manager} {unit}")
if verb == "disable":
    (root / "enabled").unlink(missing_ok=True)
if verb in ("stop", "restart") and (root / "main-pid").exists():
    subprocess.run(["kill", (root / "main-pid").read_text()], stderr=subprocess.DEVNULL)
    (root / "main-pid").unlink()
if verb in ("start", "restart"):
    line = re.search("^ExecStart=(.*)", next(root.rglob(unit)).read_text(), re.M)[1]
    command = shlex.split(line.replace("%%", "%").replace("$$", "$"))
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    env = {"PATH": os.defpath, "FAKE_NVML_STATE": os.environ["FAKE_NVML_STATE"]}
    service = subprocess.Popen(command, env=env, cwd="/", start_new_session=True, **quiet)
    (root / "main-pid").write_text(str(service.pid))
"""
# Its environments have the tests' libraries, and a pip that only unpacks the wheel, so nothing is downloaded.
PYTHON = """
import pathlib, site, sys, venv
PIP = '''
import os, pathlib, sys, zipfile
machine = pathlib.Path(os.environ["MACHINE"])
if (machine / "no-index").exists():
    sys.exit("No matching distribution found")
if sys.argv[1] == "install":
    (machine / "requirement").write_text(sys.argv[-1])
    zipfile.ZipFile(sys.argv[-1].removesuffix("[celery]")).extractall(pathlib.Path(__file__).parent)
'''
if sys.argv[1:3] == ["-m", "venv"]:
    venv.create(sys.argv[-1], symlinks=True)
    [packages] = pathlib.Path(sys.argv[-1]).glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(site.getsitepackages()[0])
    (packages / "pip.py").write_text(PIP)
"""
LOGINCTL = """
case $* in
*enable-linger*) [ -e "$MACHINE/may-linger" ] && touch "$MACHINE/lingers" "$MACHINE/has-user-manager" ;;
*) if [ -e "$MACHINE/lingers" ]; then echo Linger=yes; else echo Linger=no; fi ;;
esac
"""


class Machine:
    def __init__(self, root, script, server):
        self.root, self.script, self.server = root, script, server
        home = root / "a 100% home"
        self.installed = home / ".local/share/gpulse-agent" / os.uname().nodename
        self.system_units = root / "etc/systemd/system"
        self.env = FakeNvml(root / "nvml").env | {
            "PATH": f"{root / 'bin'}:{os.defpath}",
            "HOME": str(home),
            "MACHINE": str(root),
            "GPULSE_SYSTEM_UNIT_DIR": str(self.system_units),
        }
        self.add_program("systemctl", SYSTEMCTL, sys.executable)
        self.add_program("loginctl", LOGINCTL)
        self.add_program("python3", PYTHON, sys.executable)

    def add_program(self, name, code, interpreter="/bin/sh"):
        path = self.root / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!{interpreter}\n{code}")
        path.chmod(0o755)

    def set_up(self, uid, *traits):
        self.add_program("id", f'if [ "$1" = -u ]; then echo {uid}; else echo ada; fi')
        for trait in traits:
            (self.root / trait).touch()

    def install(self, *flags, token=TOKEN):
        command = ["sh", "-s", "--", "--server", self.server.url, *flags]
        env = self.env | ({"GPULSE_TOKEN": token} if token else {})
        return subprocess.run(command, input=self.script, env=env, cwd=self.root, capture_output=True, text=True)

    def agents(self):
        """Its own processes: no other has this directory in its command line."""
        commands = {process: process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])}
        return [
            process
            for process, words in commands.items()
            if "agent" in words and words[0].startswith(str(self.installed))
        ]

    def power_off(self):
        for agent in self.agents():
            with contextlib.suppress(psutil.NoSuchProcess):
                agent.kill()
        wait_for(lambda: not self.agents(), "the agent to end")
        (self.root / "main-pid").unlink(missing_ok=True)

    def start_enabled_unit(self):
        manager, unit = (self.root / "enabled").read_text().split()
        subprocess.run([self.root / "bin/systemctl", f"--{manager}", "start", unit], env=self.env, check=True)

    def reboot(self):
        """Returns the first report after it."""
        self.power_off()
        before = {report.run_id for report in self.server.reports}
        self.start_enabled_unit()
        return wait_for(lambda: [report for report in self.server.reports if report.run_id not in before], "a report")[
            0
        ]

    def verified_unit(self):
        [unit] = self.root.rglob("*.service")
        command = [require_program("systemd-analyze", package="systemd"), "verify", unit]
        result = subprocess.run(command, capture_output=True, text=True)
        assert (result.returncode, [line for line in result.stderr.splitlines() if unit.name in line]) == (0, [])
        return unit


@pytest.fixture
def machine(as_role, tmp_path, cleanup):
    machine = Machine(tmp_path, as_role(Role.AGENT).get("/api/v1/agent-installer").text, cleanup(StubServer()))
    yield machine
    machine.power_off()


def test_as_root_the_agent_comes_back_after_a_reboot_with_its_flags_and_shows_no_token(machine):
    machine.set_up(0, "has-system-manager")
    machine.env["GPULSE_NCCL_RAS"] = "0"  # off, so that the agent connects to no engine's NCCL port
    label = """it's "$HOME" `at` 100% \\ x"""
    result = machine.install("--token", TOKEN, "--label", f"note={label}", "--log-file", "logs/*.log", token=None)
    assert "Enrolled as" in result.stdout and "starts at boot" in result.stdout, result.stderr
    report = machine.reboot()
    assert report.labels == {"note": label} and len(report.gpus) == 1
    [setup] = machine.root.rglob("setup.json")
    assert json.loads(setup.read_text())["log_globs"] == [str(machine.root / "logs/*.log")]
    assert "export GPULSE_NCCL_RAS='0'" in (machine.installed / "start").read_text()
    unit = machine.verified_unit()
    assert unit.parent == machine.system_units and "WantedBy=multi-user.target" in unit.read_text()
    assert TOKEN not in unit.read_text() + " ".join(machine.agents()[0].cmdline())
    assert (machine.installed / "start").stat().st_mode & 0o077 == 0


def test_running_it_again_leaves_one_agent_with_the_same_key_whichever_way_the_last_was_started(machine):
    machine.set_up(0)
    result = machine.install()
    assert "systemd is not running" in result.stdout and "NOT start after a reboot" in result.stdout
    assert len(machine.agents()) == 1 and not list(machine.root.rglob("*.service"))
    machine.set_up(0, "has-system-manager")
    machine.server.owners[default_name()] = machine.server.claims[0]
    for rack in ("a", "b"):
        assert machine.install("--label", f"rack={rack}").returncode == 0
        assert len(machine.agents()) == 1
    assert machine.reboot().labels == {"rack": "b"} and len(set(machine.server.claims)) == 1


def test_another_user_gets_a_user_unit_that_lingers_and_runs_only_on_this_machine(machine):
    machine.set_up(1000, "has-system-manager", "may-linger")
    assert "starts at boot" in machine.install().stdout
    unit = machine.verified_unit()
    assert unit.parent == Path(machine.env["HOME"], ".config/systemd/user") and (machine.root / "lingers").exists()
    assert {f"ConditionHost={os.uname().nodename}", "WantedBy=default.target"} <= set(unit.read_text().splitlines())
    assert machine.reboot()


def test_a_user_who_may_not_linger_is_told_what_to_ask_for_and_the_agent_outlives_their_login(machine):
    machine.set_up(1000, "has-system-manager", "has-user-manager")
    output = machine.install().stdout
    assert "sudo loginctl enable-linger ada" in output and "starts at boot" not in output
    [agent] = machine.agents()
    assert not (machine.root / "main-pid").exists()
    machine.start_enabled_unit()  # as at their next login
    unit_pid = int((machine.root / "main-pid").read_text())
    wait_for(lambda: not psutil.pid_exists(unit_pid) or psutil.Process(unit_pid).status() == "zombie", "it to yield")
    assert (machine.agents(), int((machine.installed / "pid").read_text())) == ([agent], agent.pid)
    assert machine.reboot()


def test_an_agent_that_cannot_start_fails_the_install_and_is_not_left_to_restart_for_ever(machine):
    machine.set_up(0, "has-system-manager")
    result = machine.install(token="wrong")
    assert result.returncode == 2 and "token was refused" in result.stderr
    assert not (machine.root / "enabled").exists() and not machine.agents()


def test_an_upgrade_removes_the_old_install_and_one_that_fails_leaves_the_agent_running(machine):
    machine.set_up(0, "has-system-manager")
    for released in ("code/agent", "venv/lib"):
        (machine.installed / released).mkdir(parents=True)
    assert machine.install().returncode == 0
    agents, files = machine.agents(), {path.name for path in machine.installed.iterdir()}
    assert files == {"agent.log", "gpulse", "pid", "start", "venv", (machine.installed / "venv").resolve().name}
    machine.set_up(0, "no-index")
    assert "PIP_INDEX_URL" in machine.install().stderr
    assert machine.agents() == agents and len(list(machine.installed.glob("venv.*"))) == 1
    assert machine.reboot()


def test_the_celery_extra_is_installed_only_where_there_is_a_broker(machine, settings):
    def requirement(*flags):
        machine.script = installer.script()
        assert machine.install(*flags).returncode == 0
        return (machine.root / "requirement").read_text()

    machine.set_up(0)
    broker = f"redis://127.0.0.1:{free_port()}/0"
    assert requirement().endswith(f"/gpulse_agent-{gpulse_version()}-py3-none-any.whl")
    assert requirement("--broker", broker).endswith(".whl[celery]")
    settings.AGENT_BROKER_URL = broker
    assert requirement().endswith(".whl[celery]")


def test_a_unit_that_an_admin_wrote_is_left_alone(machine):
    machine.set_up(0, "has-system-manager")
    machine.system_units.mkdir(parents=True)
    (machine.system_units / "gpulse-agent.service").write_text("[Unit]\n")
    result = machine.install()
    assert result.returncode == 2 and "gpulse-agent.service" in result.stderr and not machine.agents()
    assert (machine.system_units / "gpulse-agent.service").read_text() == "[Unit]\n"


def test_a_taken_name_stops_it_before_anything_is_installed_unless_it_may_ask_for_a_takeover(machine):
    machine.set_up(0, "no-index")
    machine.server.owners = {default_name(): "another claim", "gpu-7": "another claim"}
    for flags in ((), ("--name", "gpu-7"), ("--name=gpu-7",)):
        result = machine.install(*flags)
        assert result.returncode == 2 and result.stderr.endswith("nothing was installed: the reason\n")
        assert not machine.installed.exists()
    for flags in (("--name", "gpu-8"), ("--ask-takeover",)):
        assert "pip could not install" in machine.install(*flags).stderr
    assert "--ask-takeover" not in (machine.installed / "start.new").read_text()
