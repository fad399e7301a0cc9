import json
import socket
import ssl
import sys
import threading
import time

import pytest
from typer.testing import CliRunner

from gpulse.agent.delivery.credentials import NodeCredentials
from gpulse.agent.delivery.http_transport import HttpTransport, ServerResponse
from gpulse.agent.doctor import host, network
from gpulse.agent.doctor.driver import check_driver
from gpulse.agent.doctor.results import ok, run_checks
from gpulse.agent.find_running_agent import AgentSetup, setup_file
from gpulse.agent.pause_file import REQUEST_FILE, PauseRequest
from gpulse.agent.procfs import HostPaths, ProcFs
from gpulse.agent.state import locked
from gpulse.cli.main import app
from gpulse.protocol.envelope import KEY_CHECK, REPORT_PATH, Enrolment
from tests.support.doctor import troubles, unused_address
from tests.support.nvml import NO_PERMISSION, VERSION_MISMATCH, card, error
from tests.support.scripted_server import ScriptedServer


@pytest.fixture
def roots(tmp_path):
    return HostPaths(**{name: tmp_path / name for name in ("proc", "cgroup", "kmsg", "kubelet")})


@pytest.mark.parametrize(("code", "fix"), [(VERSION_MISMATCH, "Reboot"), (NO_PERMISSION, "/dev/nvidia*")])
def test_a_driver_that_cannot_be_used_is_a_problem(nvml, roots, code, fix):
    nvml.set_driver(init=error(code))
    assert fix in troubles(check_driver(roots, None))["problem driver"]


def test_a_lost_gpu_and_one_that_hides_its_processes_are_named(nvml, roots):
    nvml.set_gpus([card(processes=None), card(lost=True)])
    found = troubles(check_driver(roots, None))
    assert "GPU 0 does not list its processes" in found["warning GPUs"]
    assert "GPU 1 is lost" in found["problem GPUs"] and "gpulse agent pause" in found["problem GPUs"]


def test_the_driver_is_left_alone_during_a_pause(roots, tmp_path, monkeypatch):
    monkeypatch.delattr("gpulse.agent.doctor.driver.NvmlReader")
    (tmp_path / REQUEST_FILE).write_text(PauseRequest(id="p", until=time.time() + 60).model_dump_json())
    assert "gpulse agent resume" in troubles(check_driver(roots, tmp_path))["warning driver"]


def test_a_container_that_sees_too_little_is_told_which_flags_it_lacks(roots):
    (roots.proc / "self/ns").mkdir(parents=True)
    (roots.proc / "self/ns/pid").symlink_to("pid:[4026532000]")
    (roots.proc / "self/mountinfo").write_text("22 1 0:5 / /proc rw - proc proc rw,hidepid=invisible\n")
    found = troubles([*host.check_processes(ProcFs(roots.proc)), *host.check_kernel_log(roots.kmsg)])
    assert "--pid=host" in found["warning pid namespace"]
    assert "hidepid hides" in found["problem processes"]
    assert "CAP_SYSLOG" in found["warning kernel log"]


def test_logs_that_cannot_be_found_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    lines = [*host.check_log_files([f"{tmp_path}/*.log"]), *host.check_docker(f"unix://{tmp_path}/docker.sock")]
    found = troubles([*lines, *host.check_journal("vllm")])
    assert "*.log matches no file" in found["warning log files"]
    assert "DOCKER_HOST" in found["problem Docker"]
    assert "systemd-journal" in found["problem journal"]


def test_a_stopped_agent_and_its_waiting_reports_are_named(tmp_path):
    with locked(tmp_path):
        assert "problem agent" not in troubles(host.check_state_dir(tmp_path))
    (tmp_path / "spool").mkdir()
    (tmp_path / "spool/1.json").touch()
    found = troubles(host.check_state_dir(tmp_path))
    assert "Start it" in found["problem agent"] and "1 report(s) wait" in found["warning spool"]


def untrusted():
    failure = ssl.SSLCertVerificationError()
    failure.verify_message = "self-signed certificate"
    return failure


@pytest.mark.parametrize(
    ("outcome", "fix"),
    [
        (socket.gaierror(-2, "Name or service not known"), "DNS"),
        (ConnectionRefusedError(), "--host 0.0.0.0"),
        (TimeoutError(), "firewall"),
        (untrusted(), "SSL_CERT_FILE"),
        (ServerResponse(302, b"", None), "follow no redirect"),
        (ServerResponse(502, b"", None), "on the server"),
        (ServerResponse(200, b"<html>", None), "host and port"),
    ],
)
def test_each_way_of_not_reaching_the_server_has_its_own_fix(monkeypatch, outcome, fix):
    def health(_):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(HttpTransport, "health", health)
    monkeypatch.delattr(HttpTransport, "send")
    assert fix in troubles(network.check_server("http://localhost", "gpu-1", "key"))["problem server"]


def test_a_wrong_clock_and_a_missing_key_are_named(monkeypatch):
    monkeypatch.setattr(HttpTransport, "health", lambda _: ServerResponse(200, b"ok", "Wed, 01 Jan 2020 00:00:00 GMT"))
    found = troubles(network.check_server("http://localhost", "gpu-1", None))
    assert "ahead of the server's" in found["warning clock"] and "NTP" in found["warning clock"]
    assert "--token" in found["warning node key"]


def test_a_broker_without_the_celery_extra_is_a_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "celery", None)
    assert "`celery` extra" in troubles(network.check_broker("redis://127.0.0.1:1/0"))["warning broker"]


def test_a_check_that_hangs_or_breaks_holds_up_no_other_and_quotes_no_exception():
    released = threading.Event()

    def hang():
        yield ok("slow", "so far")
        released.wait()

    def crash():
        raise RuntimeError("hunter2")

    lines = run_checks({"broken": crash, "well": lambda: [ok("well", "yes")], "slow": hang}, deadline_seconds=0.5)
    released.set()
    assert [line.status for line in lines] == ["problem", "ok", "ok", "problem"]
    assert "hunter2" not in str(lines)


def test_the_command_uses_the_agents_own_settings_changes_nothing_and_prints_no_secret(
    nvml, tmp_path, stack, monkeypatch
):
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # else it would end this process
    server = stack.enter_context(ScriptedServer({"/healthz": "ok", REPORT_PATH: (401, {"detail": "it was revoked"})}))
    broker, state = f"redis://agent:hunter2@{stack.enter_context(unused_address())}/0", tmp_path / "state"
    stack.enter_context(locked(state))
    NodeCredentials(state / "credentials.json", "gpu-1").accept(Enrolment(key="hunter2-key", broker_url=broker))
    setup_file(state).save(AgentSetup(name="gpu-1", server=server.url))
    before = {path: path.read_bytes() for path in state.iterdir()}

    text, as_json = (CliRunner().invoke(app, ["doctor", "--state-dir", str(state), *more]) for more in ([], ["--json"]))
    assert (text.exit_code, as_json.exit_code) == (1, 1)
    statuses = {check["check"]: check["status"] for check in json.loads(as_json.stdout)["checks"]}
    assert statuses.items() >= {"driver": "ok", "server": "ok", "node key": "problem", "broker": "problem"}.items()
    assert "it was revoked" in text.stdout and "Fix: Check that Redis runs" in text.stdout
    assert "hunter2" not in text.output + as_json.output + str(server.requests)
    assert {request.body["report"] for request in server.requests if request.body} == {KEY_CHECK}
    assert {path: path.read_bytes() for path in state.iterdir()} == before
