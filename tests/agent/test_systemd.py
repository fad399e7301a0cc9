import os

import pytest

from gpulse.agent.errors import AgentError
from gpulse.agent.optional_features import OptionalFeatures
from gpulse.agent.supervisors import supervision, systemd
from gpulse.protocol.report_size import report_json
from tests.agent.reports import engine_of
from tests.agent.supervised import (
    CUDA_OOM,
    OPENING,
    READY,
    WEIGHTS,
    report_where,
    startup_lines,
    supervised_exits,
    unseen_engines,
)
from tests.support.journal import Journal

pytestmark = pytest.mark.usefixtures("nvml")


@pytest.fixture(autouse=True)
def journal(tmp_path, monkeypatch):
    journal = Journal(tmp_path / "bin")
    monkeypatch.setenv("PATH", f"{journal.folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(systemd, "RETRY_SECONDS", 0.05)
    monkeypatch.setattr(supervision, "SETTLE_SECONDS", 0.05)
    return journal


def test_each_invocation_of_a_unit_has_one_exit_with_its_own_lines_and_cause(journal, collector):
    journal.start("before the agent's time")
    journal.fail()
    agent = collector(journal_units=["vllm"])
    journal.start(f"\x1b[31m{CUDA_OOM}\x1b[0m")
    journal.print("Received request 1: prompt: 'private", _LINE_BREAK="line-max")
    journal.print("still private'")
    journal.fail()
    journal.start("two")
    journal.oom()
    journal.fail("oom-kill", "killed", 9)
    journal.start("three")
    journal.print("forged", UNIT=journal.unit, MESSAGE_ID="fe6faa94e7774663a0da52717891d8ef")
    journal.fail("signal", "killed", 9)
    journal.start("four")
    journal.stop()
    exits = supervised_exits(agent, 4)
    assert [
        (engine_exit.log_lines[0], engine_exit.exit_code, engine_exit.oom_killed, engine_exit.stopped_on_purpose)
        for engine_exit in exits
    ] == [
        (CUDA_OOM, 1, False, False),
        ("two", 137, True, False),
        ("three", 137, False, False),
        ("four", None, False, True),
    ]
    assert (exits[0].supervised_as, exits[0].engine.model) == ("vllm.service", "org/model")
    assert not any(secret in report_json(event) for event in exits for secret in ("private", "key-1234"))


def test_a_seen_engine_gets_its_startup_lines_from_far_back_and_ends_once(journal, collector, vllm, monkeypatch):
    monkeypatch.setattr(systemd, "HISTORY_ENTRIES", 10)
    server = vllm()
    journal.start(OPENING, WEIGHTS, READY, *["filler"] * 30, pid=server.pid)
    agent = collector(journal_units=["vllm.service"])
    report = agent.collect()
    assert (startup_lines(report, engine_of(report, server)), unseen_engines(report)) == ([WEIGHTS], [])
    journal.print(CUDA_OOM)
    server.kill()
    journal.fail()
    [event] = supervised_exits(agent, 1)
    assert (event.engine.id, event.log_lines[-1]) == (engine_of(report, server).id, CUDA_OOM)


def test_a_unit_that_only_runs_a_container_is_not_a_second_engine(journal, collector):
    agent = collector(journal_units=["vllm"])
    journal.start(command="docker run image vllm serve org/model")
    journal.print(OPENING, _COMM="docker")
    journal.fail()
    journal.start("own")
    journal.fail()
    assert [event.log_lines for event in supervised_exits(agent, 1)] == [["own"]]


def test_a_journal_that_refuses_is_said_once_and_read_when_it_can_be(journal, collector, caplog):
    journal.refusal.write_text("No journal files were opened due to insufficient permissions.")
    agent = collector(journal_units=["vllm"])
    assert "insufficient permissions" in agent.collect().supervisors[0].detail
    journal.start(OPENING)
    journal.refusal.unlink()
    assert report_where(agent, unseen_engines).supervisors[0].readable
    assert caplog.text.count("Cannot read the journal") == 1


def test_a_missing_journalctl_is_said_in_the_report(collector, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    assert "journalctl cannot be run" in collector(journal_units=["vllm"]).collect().supervisors[0].detail


@pytest.mark.parametrize("unit", ["", "--merge", "a b"])
def test_what_is_no_units_name_is_refused(unit):
    with pytest.raises(AgentError, match="--journal-unit"):
        OptionalFeatures(journal_units=[unit])
