"""Agents on Celery outlive a restore from a backup that was taken before they enrolled."""

from tests.support.nvml import FakeNvml, card
from tests.support.services import redis_server, wait_for


def test_a_node_with_a_token_enrols_again_and_one_without_asks_for_approval(gpulse, tmp_path):
    gpulse.env["GPULSE_REDIS_URL"] = gpulse.env["GPULSE_AGENT_BROKER_URL"] = gpulse.enter_context(redis_server())
    gpulse.serve("up", "--no-agent")

    def new_token(name):
        return gpulse.request("POST", "/api/v1/tokens", json={"name": name, "role": "agent"}).json()["token"]

    tokens = {"old-token": new_token("old")}
    assert gpulse.call("backup", "gpulse.backup").returncode == 0
    tokens["new-token"] = new_token("new")  # which the restore removes
    for name, token in tokens.items():
        nvml = FakeNvml(tmp_path / name)
        nvml.set_gpus([card(uuid=f"GPU-{name}")])
        gpulse.start("agent", "--server", gpulse.url, "--token", token, "--name", name, "--interval", 0.5, env=nvml.env)
    for name in tokens:
        gpulse.wait_for_item("nodes", name=name, transport="celery")

    assert gpulse.call("restore", "--replace", "gpulse.backup").returncode == 0
    gpulse.wait_for_item("gpus", node="old-token")
    wait_for(lambda: any(key["takeover"] for key in gpulse.items("node-keys")), "a request for approval")
    assert [gpu["node"] for gpu in gpulse.items("gpus")] == ["old-token"]
    assert gpulse.call("node", "approve", "new-token").returncode == 0
    gpulse.wait_for_item("gpus", node="new-token")
    assert "Traceback" not in gpulse.output
