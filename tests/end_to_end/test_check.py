import json

import pytest

from tests.support.exporter import page, series
from tests.support.scripted_server import HANG, ScriptedServer, recorded_vllm
from tests.support.services import free_port

CHAT = "/v1/chat/completions"
BANG = {"choices": [{"delta": {"content": "!"}}]}


@pytest.fixture
def vllm(cleanup):
    return lambda routes=None: cleanup(ScriptedServer(recorded_vllm() | (routes or {})))


@pytest.fixture
def check(gpulse, tmp_path):
    """Runs it among settings that it must ignore, and requires that it leave nothing behind."""

    def check(fleet, *flags):
        (tmp_path / "fleet.yaml").write_text(fleet)
        (scratch := tmp_path / "scratch").mkdir(exist_ok=True)
        ignored = {"GPULSE_DATABASE_URL": "not a database", "GPULSE_REDIS_URL": "not a broker"}
        result = gpulse.call("check", "fleet.yaml", *flags, env=ignored | {"TMPDIR": str(scratch), "KEY": "hunter2"})
        assert not list(scratch.iterdir()) and not (tmp_path / "data").exists()
        assert "hunter2" not in result.stdout + result.stderr
        return result

    return check


def test_a_healthy_fleet_exits_0_after_one_probe_and_a_receivers_variable_need_not_be_set(check, vllm):
    chat, unwatched = vllm(), vllm()
    result = check(f"""
endpoints:
  - {{name: chat, url: "{chat.url}", api_key: "${{KEY}}"}}
  - {{name: quiet, url: "{unwatched.url}", probe: "off"}}
receivers: [{{name: ops, webhook: "${{UNSET}}"}}]
""")
    assert (result.returncode, result.stderr) == (0, "")
    assert [line.split()[:2] for line in result.stdout.splitlines()] == [["chat", "serving"], ["quiet", "unknown"]]
    assert (chat.paths.count(CHAT), unwatched.paths) == (1, [])


def test_each_kind_of_failure_gets_its_state_and_finding_and_nobody_is_notified(check, vllm, cleanup):
    frozen, receiver, closed = vllm({CHAT: [HANG]}), cleanup(ScriptedServer()), f"127.0.0.1:{free_port()}"
    babbling = vllm({CHAT: f"data: {json.dumps(BANG)}\n\n" * 8 + "data: [DONE]\n\n"})
    bare = vllm({"/metrics": ""})
    broken = vllm({CHAT: (500, {"error": {"message": "no luck with hunter2"}})})
    exporter = cleanup(
        ScriptedServer({"/metrics": page(series(0, {"FB_FREE": 0, "FB_USED": 900, "FB_RESERVED": 300}))})
    )
    result = check(
        f"""
nodes: [{{dcgm: "{exporter.url}"}}]
endpoints:
  - {{name: frozen, url: "{frozen.url}", stuck_after: 2s}}
  - {{name: passive, url: "{frozen.url}", stuck_after: 2s, probe: passive}}
  - {{name: closed, url: "{closed}"}}
  - {{name: broken, url: "{broken.url}", api_key: "${{KEY}}"}}
  - {{name: babbling, url: "{babbling.url}"}}
  - {{name: pool, replicas: ["{vllm().url}", "{closed}"]}}
  - {{name: tight, url: "{bare.url}", node: gpu-7, launch: vllm serve m --gpu-memory-utilization 0.99}}
receivers: [{{name: ops, webhook: "{receiver.url}"}}]
""",
        "--json",
    )
    endpoints = {endpoint["name"]: endpoint for endpoint in json.loads(result.stdout)["endpoints"]}
    assert {
        name: (endpoint["state"], [f["cause"] for f in endpoint["findings"]]) for name, endpoint in endpoints.items()
    } == {
        "frozen": ("stuck", ["engine-hang"]),
        "passive": ("stuck", ["engine-hang"]),
        "closed": ("down", ["connection-refused"]),
        "broken": ("down", ["generation-fails"]),
        "babbling": ("degraded", ["degenerate-output"]),
        "pool": ("degraded", ["connection-refused"]),
        "tight": ("serving", ["reserved-memory"]),
    }
    assert [replica["state"] for replica in endpoints["pool"]["replicas"]] == ["serving", "down"]
    assert (result.returncode, result.stderr, receiver.requests) == (1, "", [])


def test_bad_input_exits_2_with_one_line(check):
    result = check("endpoints: []")
    assert (result.returncode, result.stdout, result.stderr) == (2, "", "gpulse: fleet.yaml lists no endpoints\n")
