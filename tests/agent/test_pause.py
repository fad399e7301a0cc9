import json
import sys
import time

import psutil
import pytest

from gpulse.agent import find_running_agent, pause_client
from gpulse.agent.errors import AgentError
from gpulse.agent.nvml.pipe import NvmlChild
from gpulse.agent.pause_file import REQUEST_FILE, PauseStatus, current_pause, status_file
from gpulse.agent.state import locked
from tests.agent.stub_server import TOKEN
from tests.support.nvml import default_uuid
from tests.support.services import running, wait_for


@pytest.fixture
def state(tmp_path, monkeypatch, only_our_processes):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(find_running_agent, "_SERVICE_STATE_DIR", tmp_path / "no-service")
    return tmp_path / "somewhere"


def test_a_running_agent_is_found_lets_go_stays_paused_when_restarted_and_loads_the_new_driver(nvml, server, state):
    command = [sys.executable, "-P", "-m", "gpulse", "agent", "--server", server.url, "--token", TOKEN]
    command += ["--name", "node-1", "--interval", "0.2", "--state-dir", state]
    with running(command) as agent:
        wait_for(lambda: server.reports, "a report")
        assert psutil.Process(agent.pid).children()
        assert find_running_agent.find_state_dir(None) == state
        assert find_running_agent.find_state_dir("another") is None
        assert pause_client.pause(state, 600, 30).is_done
        assert psutil.Process(agent.pid).children() == []
        wait_for(lambda: sum(bool(report.paused_until) for report in server.reports) > 1, "heartbeats")
    first_run = server.reports[0].run_id
    with running(command) as agent:
        report = wait_for(
            lambda: next((received for received in server.reports if received.run_id != first_run), None), "a restart"
        )
        assert psutil.Process(agent.pid).children() == []
        assert (report.driver.status, report.paused_until) == ("paused", current_pause(state).until)
        assert [(gpu.uuid, gpu.status, gpu.processes) for gpu in report.gpus] == [(default_uuid(0), "paused", None)]
        nvml.set_driver(version="595.10")
        outcome = pause_client.resume(state, 30)
        assert outcome.is_done
        assert "595.10" in outcome.message
        pause_client.pause(state, 1, 30)
        wait_for(lambda: not current_pause(state) and psutil.Process(agent.pid).children(), "the pause to run out")


def test_a_reader_that_the_driver_blocks_is_named_until_it_ends(nvml, collector, monkeypatch):
    made = collector()
    made.collect()
    with monkeypatch.context() as patch:
        patch.setattr(NvmlChild, "has_ended", lambda _: False)
        assert len(made.release_driver()) == 1
    assert made.release_driver() == []


def test_pause_does_not_claim_what_the_agent_has_not_confirmed(state, monkeypatch):
    with locked(state):
        status_file(state).save(PauseStatus(pause_id="an earlier one"))
        silent = pause_client.pause(state, 60, 0)
        monkeypatch.setattr(pause_client.uuid, "uuid4", lambda: type("Id", (), {"hex": "this one"}))
        status_file(state).save(PauseStatus(pause_id="this one", readers=[4242]))
        blocked = pause_client.pause(state, 60, 0)
    assert (silent.is_done, blocked.is_done) == (False, False)
    assert "has not responded" in silent.message
    assert "pid 4242" in blocked.message
    assert "No agent is running" in pause_client.pause(state, 60, 0).message


@pytest.mark.parametrize("seconds", [0, 24 * 3600 + 1])
def test_a_pause_must_have_an_end(state, seconds):
    with pytest.raises(AgentError, match="from 1s to 24h"):
        pause_client.pause(state, seconds, 0)


@pytest.mark.parametrize("ahead", [-1, 10 * 24 * 3600, float("nan"), None])
def test_a_pause_that_is_over_endless_or_damaged_is_not_kept(tmp_path, ahead):
    text = "\0{" if ahead is None else json.dumps({"id": "a", "until": time.time() + ahead})
    (tmp_path / REQUEST_FILE).write_text(text)
    assert current_pause(tmp_path) is None
