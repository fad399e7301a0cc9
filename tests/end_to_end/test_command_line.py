import json
import re
import socket

import httpx
import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from gpulse.simulator.engine import SimulatedVllm
from tests.support.nvml import FakeNvml, default_uuid
from tests.support.services import free_port, wait_for

CLOSED = "127.0.0.1:{port}"  # a free one, filled in by the test


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        ("frobnicate", {}, "No such command"),
        ("up --port http", {}, "--port"),
        ("up --port {port} --watch ftp://x", {}, "--watch must start with http"),
        ("up --port {port} --config missing.yaml", {}, "missing.yaml: no such file"),
        ("up --demo --watch x", {}, "--demo watches nothing real"),
        ("up --port {port}", {"GPULSE_REDIS_URL": "localhost"}, "GPULSE_REDIS_URL must start with redis://"),
        ("up --port {port}", {"GPULSE_REDIS_URL": "redis://:hunter2@127.0.0.1:x"}, "is not a valid URL"),
        ("up --port {port}", {"GPULSE_DATABASE_URL": f"postgres://a:hunter2@{CLOSED}/a"}, "cannot use the database"),
        ("web --port {port}", {}, "set GPULSE_SECRET_KEY"),
        ("worker", {"GPULSE_SECRET_KEY": "key"}, "set GPULSE_REDIS_URL"),
        ("token create x --role king", {}, "'king' is not one of"),
        ("agent", {}, "give --server"),
        (f"agent --server http://{CLOSED} --interval soon", {}, "--interval must be a duration"),
        (f"agent --server http://{CLOSED}", {}, "--token is needed"),
    ],
)
def test_bad_usage_exits_2_with_one_line_that_names_the_cause(gpulse, arguments, env, cause):
    env = {name: value.format(port=free_port()) for name, value in env.items()}
    result = gpulse.call(*arguments.format(port=gpulse.port).split(), env=env)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), result.stderr
    assert cause in result.stderr and "hunter2" not in result.stderr


def test_a_port_in_use_is_named(gpulse):
    with socket.create_server(("127.0.0.1", gpulse.port)):
        assert "address already in use" in gpulse.call("up", "--port", gpulse.port).stderr


def test_one_report_needs_no_server_and_writes_nothing(gpulse, tmp_path):
    report = json.loads(gpulse.call("agent", "--once", env=FakeNvml(tmp_path / "nvml").env).stdout)
    assert [gpu["uuid"] for gpu in report["gpus"]] == [default_uuid(0)]
    assert [path.name for path in tmp_path.iterdir()] == ["nvml"]


def test_a_wrong_secret_key_is_refused_until_the_secrets_are_forgotten(gpulse, tmp_path):
    (tmp_path / "fleet.yaml").write_text("endpoints: [{name: chat, url: x, api_key: k, probe: off}]")
    assert gpulse.call("apply", "fleet.yaml").stdout == "created   endpoint chat\n"
    assert (tmp_path / "data" / "secret-key").stat().st_mode & 0o777 == 0o600
    gpulse.env["GPULSE_SECRET_KEY"] = "another"
    assert "not the one this database was set up with" in gpulse.call("apply", "fleet.yaml").stderr
    gpulse.call("forget-secrets", "--yes")
    assert gpulse.call("apply", "fleet.yaml").stdout == "updated   endpoint chat\n"


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_up_watches_an_address_listens_on_loopback_only_and_leaves_no_child_behind(gpulse, tmp_path, ending):
    engine = SimulatedVllm().start()
    gpulse.callback(engine.stop)
    gpulse.env |= FakeNvml(tmp_path / "nvml").env
    server = gpulse.serve("up", "--watch", engine.url)
    gpulse.wait_for_item("endpoints", engine="vllm", state="serving")
    gpulse.wait_for_item("gpus", uuid=default_uuid(0))
    assert "another `gpulse up`" in gpulse.call("up", "--port", free_port()).stderr

    family = [parent := psutil.Process(server.pid), *parent.children(recursive=True)]
    listening = [c.laddr for member in family for c in member.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", gpulse.port)]
    getattr(server, ending)()
    assert server.wait(30) == (0 if ending == "terminate" else -9)
    wait_for(lambda: not any(m.is_running() and m.status() != psutil.STATUS_ZOMBIE for m in family), "them to end")


def test_the_socket_needs_a_token_or_a_login_from_our_own_pages(gpulse):
    gpulse.serve("up", "--no-agent")
    with httpx.Client(base_url=gpulse.url, trust_env=False) as browser:
        csrf = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', browser.get("/login").text)[1]
        password = re.search(r"Password: (\S+)", gpulse.call("reset-password").stdout)[1]
        browser.post("/login", data={"username": "admin", "password": password, "csrfmiddlewaretoken": csrf})
        cookie = f"gpulse_session={browser.cookies['gpulse_session']}"

    def title(headers, page="/"):
        try:
            with connect(
                f"ws://127.0.0.1:{gpulse.port}/ws/live?page={page}", additional_headers=headers, proxy=None
            ) as live:
                return json.loads(live.recv(30))["title"]
        except InvalidStatus:
            return None

    viewer = {"Authorization": f"Bearer {gpulse.token('viewer')}"}
    assert title(viewer) == title({"Cookie": cookie, "Origin": gpulse.url}) == "Overview"
    assert (title(viewer, "/nodes/gone"), title(viewer, "/receivers")) == ("Not found", None)
    assert title({}) is title({"Authorization": f"Bearer {gpulse.token('agent')}"}) is None
    assert title({"Cookie": cookie, "Origin": "http://127.0.0.1:1"}) is None


def test_a_huge_report_with_no_length_gets_an_answer_and_is_counted(gpulse):
    gpulse.serve("up", "--no-agent")
    assert gpulse.request("POST", "/api/v1/reports", content=(b" " * 2**20 for _ in range(20))).status_code == 413
    assert 'gpulse_reports_refused_total{reason="oversized"} 1.0' in gpulse.request("GET", "/metrics").text
