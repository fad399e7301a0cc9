"""Servers that still answer their health checks with something, and serve nobody."""

import pytest

from gpulse.clients.generation_probe import ProbeOutcome
from gpulse.clients.health_check import Health
from gpulse.fleetfile.check import check_fleet
from gpulse.fleetfile.fleet_file import read_fleet_file
from tests.support.scripted_server import ScriptedServer, recorded_vllm


def test_a_server_that_drops_every_request_for_tokens_pages(rig, pager):
    server = rig.endpoint()
    rig.run(20)
    server.probe_outcome = ProbeOutcome.UNREACHABLE
    rig.run(120)
    assert (pager.heard(), pager.last["cause"]) == ([("endpoint-down", "open")], "generation-fails")


def test_a_server_that_served_and_then_stays_not_ready_pages(rig, pager):
    server = rig.endpoint()
    rig.run(20)
    server.health = Health.LOADING
    rig.run(120)
    assert (pager.heard(), pager.last["cause"]) == ([("endpoint-down", "open")], "reloading")


def test_a_server_that_loads_briefly_after_a_planned_restart_pages_nobody(rig, pager):
    node = rig.node()
    engine, server = node.launch(), rig.endpoint()
    rig.run(20)
    node.end(engine, stopped_on_purpose=True)
    node.launch(age=0)
    server.health = Health.LOADING
    rig.run(150)
    assert (rig.state(), pager.heard()) == ("starting", [])


@pytest.mark.parametrize(("is_failing", "state"), [(True, "down"), (False, "unknown")])
def test_gpulse_check_looks_at_the_url_when_the_platform_cannot_be_read(
    transactional_db, cleanup, tmp_path, is_failing, state
):
    dashboard = cleanup(ScriptedServer({"/api/serve/applications/": (503, "")}))
    gateway = cleanup(ScriptedServer(dict.fromkeys(recorded_vllm(), (503, "")) if is_failing else recorded_vllm()))
    path = tmp_path / "fleet.yaml"
    settings = f"url: '{gateway.url}', ray_serve: {{dashboard_url: '{dashboard.url}'}}, stuck_after: 2s"
    path.write_text(f"endpoints: [{{name: chat, {settings}}}]")
    (verdict,) = check_fleet(read_fleet_file(path, {}), None).endpoints
    assert (verdict.state, verdict.ok, "503" in verdict.reason.split("; ")[-1]) == (state, False, True)
