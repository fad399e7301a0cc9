import time

import pytest

from gpulse.agent.supervisors import docker, docker_api, docker_logs, supervision
from gpulse.agent.supervisors.docker_logs import LogDemultiplexer
from gpulse.protocol.report import Route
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
from tests.support.docker_daemon import DockerDaemon
from tests.support.services import wait_for

pytestmark = pytest.mark.usefixtures("nvml")


@pytest.fixture(autouse=True)
def daemon(stack, monkeypatch):
    daemon = stack.enter_context(DockerDaemon())
    monkeypatch.setenv("DOCKER_HOST", daemon.host)
    monkeypatch.setattr(docker, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(docker_logs, "_PAUSE_SECONDS", 0.02)
    monkeypatch.setattr(supervision, "SETTLE_SECONDS", 0.05)
    return daemon


def test_a_container_out_of_sight_is_an_engine_with_its_startup_lines_and_no_secret(daemon, collector):
    daemon.create("db", "postgres:17", None, command=["postgres"]).start()
    daemon.create("shell", entrypoint=["bash"], command=None).start()
    daemon.create("bench", entrypoint=["vllm"], command=["bench", "serve"]).start()
    container = daemon.create().start(OPENING, "old", CUDA_OOM)
    container.die(1)
    container.start(OPENING, WEIGHTS, READY)
    agent = collector(docker=True)
    report = report_where(agent, lambda report: any(engine.listening for engine in unseen_engines(report)))
    [engine] = unseen_engines(report)
    assert (engine.image, engine.version, engine.model) == ("vllm/vllm-openai:v0.32.0", "0.32.1", "org/model")
    assert (engine.flags["gpu-memory-utilization"], engine.routes) == ("0.8", [Route(port=18000)])
    assert startup_lines(report, engine) == [WEIGHTS]
    assert not [event for event in report.events if event.kind == "engine-exit" and event.supervisor]
    assert "key-1234" not in report_json(report)
    assert "token-5678" not in report_json(report)
    assert all(request.startswith("GET ") for request in daemon.requests)


@pytest.mark.parametrize("tty", [False, True])
def test_a_crash_loop_between_two_readings_gives_each_launch_one_exit_and_its_own_lines(daemon, collector, tty):
    agent, container = collector(docker=True), daemon.create(tty=tty)
    for number in range(3):
        container.start(OPENING, f"Received request 1: prompt: '{'private ' * 5000}'")
        container.print(f"ERROR: launch {number} failed", stream=2)
        container.die(1)
    exits = supervised_exits(agent, 3)
    assert [event.log_lines[2:] for event in exits] == [[f"ERROR: launch {number} failed"] for number in range(3)]
    assert {(event.exit_code, event.supervised_as, event.was_ready) for event in exits} == {(1, "chat", False)}
    assert "private" not in "".join(map(report_json, exits))
    assert supervised_exits(agent, 3) == exits


def test_only_an_oom_event_makes_exit_137_an_oom_and_a_stop_is_no_crash(daemon, collector):
    agent, container = collector(docker=True), daemon.create()
    container.start().oom()
    container.die(137)
    container.start().signal(1)
    container.die(137)
    container.start().oom()
    container.signal(15)
    container.signal(9)
    container.die(137)
    container.start()
    exits = supervised_exits(agent, 3)
    assert [(event.oom_killed, event.cgroup_oom_kills, event.stopped_on_purpose) for event in exits] == [
        (True, 1, False),
        (False, None, False),
        (False, None, True),
    ]
    assert exits[0].cgroup_memory_limit_bytes == 8 * 2**30


def test_a_childs_kill_is_no_exit_nor_the_cause_of_one_after_the_engine_served_on(daemon, collector):
    agent, container = collector(docker=True), daemon.create().start(OPENING, READY)
    container.oom()
    [engine] = unseen_engines(report_where(agent, unseen_engines))
    [run] = agent._supervision._registry.of(container.id)
    wait_for(lambda: run.oom_times, "the event")
    assert [unseen.id for unseen in unseen_engines(agent.collect())] == [engine.id]
    run.oom_times = [time.time() - 60]
    container.print('INFO: 10.0.0.1:5 - "POST /v1/completions HTTP/1.1" 200 OK')
    container.die(1)
    assert [event.oom_killed for event in supervised_exits(agent, 1)] == [False]


def test_a_process_that_appears_late_keeps_its_id_and_ends_once_with_dockers_word(daemon, collector, vllm, monkeypatch):
    container = daemon.create().start(OPENING, WEIGHTS)
    agent = collector(docker=True)
    [listed] = unseen_engines(agent.collect())
    server = vllm()
    monkeypatch.setattr(
        "gpulse.agent.procfs.ProcFs.container_id", lambda _, pid: container.id if pid == server.pid else None
    )
    report = agent.collect()
    assert unseen_engines(report) == [engine_of(report, server)]
    assert (engine_of(report, server).id, engine_of(report, server).image) == (listed.id, listed.image)
    container.print(CUDA_OOM)
    server.kill()
    assert engine_of(agent.collect(), server).listening is False
    container.oom()
    container.die(137)
    container.remove()
    [event] = supervised_exits(agent, 1)
    assert (event.engine.pid, event.oom_killed, event.log_lines) == (server.pid, True, [OPENING, WEIGHTS, CUDA_OOM])
    assert not unseen_engines(agent.collect())


def test_an_engine_that_its_container_outlives_has_its_lines_and_no_exit_code(daemon, collector, vllm, monkeypatch):
    monkeypatch.setattr(supervision, "EXIT_WAIT_SECONDS", 0.1)
    server = vllm()
    container = daemon.create(image="own", entrypoint=["/start"], command=None).start(OPENING, WEIGHTS, pid=server.pid)
    agent = collector(docker=True)
    report_where(agent, lambda report: startup_lines(report, engine_of(report, server)) == [WEIGHTS])
    server.kill()
    [event] = supervised_exits(agent, 1)
    assert (event.log_lines, event.exit_code, event.oom_killed) == ([OPENING, WEIGHTS], None, None)
    container.die(1)
    container.start(CUDA_OOM).die(1)
    assert [event.log_lines for event in supervised_exits(agent, 2)[1:]] == [[CUDA_OOM]]


def test_an_exit_reported_while_the_daemon_was_away_is_not_reported_again(daemon, collector, vllm):
    daemon.stop()
    agent, server = collector(docker=True), vllm()
    container = daemon.create().start(pid=server.pid)
    agent.collect()
    server.kill()
    container.die(1)
    agent.collect()
    container.start("second").die(2)
    [trace] = [departed for departed in agent._supervision._departed if server.pid in departed.starts]
    trace.owners.append(container.id)  # as its cgroup would have said
    daemon.start()
    assert [event.exit_code for event in supervised_exits(agent, 1)] == [2]


def test_an_exit_is_found_after_a_daemon_restart_that_lost_the_events(daemon, collector, caplog):
    container = daemon.create().start(OPENING)
    agent = collector(docker=True)
    daemon.stop()
    report_where(agent, lambda report: report.supervisors[0].readable is False)
    container.print("last")
    container.oom()
    container.die(137)
    daemon.events.clear()
    daemon.start()
    [event] = supervised_exits(agent, 1)
    assert (event.oom_killed, event.stopped_on_purpose, event.log_lines) == (True, None, [OPENING, "last"])
    assert caplog.text.count("Cannot read Docker") == 1


def test_a_restarted_agent_reports_what_it_missed_and_repeats_nothing(daemon, collector):
    first, container = collector(docker=True), daemon.create()
    container.start("one").die(1)
    container.start("two")
    supervised_exits(first, 1)
    first.close()
    container.oom()
    container.die(137)
    container.start("three")
    exits = supervised_exits(collector(docker=True), 1)
    assert [(event.log_lines, event.oom_killed) for event in exits] == [(["two"], True)]


def test_a_long_log_gives_its_start_and_its_end(daemon, collector, monkeypatch):
    monkeypatch.setattr(docker_logs, "MAX_BYTES_PER_REQUEST", 2000)
    monkeypatch.setattr(docker_logs, "_TAIL_LINES", 5)
    container = daemon.create().start(OPENING, WEIGHTS, READY, *["filler"] * 500, "Shutting down")
    agent = collector(docker=True)
    report_where(agent, lambda report: any(startup_lines(report, engine) for engine in unseen_engines(report)))
    container.die(1)
    [event] = supervised_exits(agent, 1)
    assert (event.log_lines[-1], len(event.log_lines) < 100) == ("Shutting down", True)


@pytest.mark.parametrize(
    ("answer", "detail"),
    [
        (403, "it answered 403"),
        ("hang", "did not respond within"),
        (b"SSH-2.0\r\n", "not HTTP"),
        (b'HTTP/1.1 200 OK\r\n\r\n{"Env": "token-5678"}', "not from Docker"),
    ],
)
def test_a_daemon_that_will_not_answer_is_said_once_and_reports_go_on(
    daemon, collector, caplog, monkeypatch, answer, detail
):
    monkeypatch.setattr(docker_api, "DEADLINE_SECONDS", 0.1)
    daemon.answer = answer
    agent = collector(docker=True)
    wait_for(lambda: len(daemon.requests) > 2, "retries")
    [status] = agent.collect().supervisors
    assert (status.readable, detail in status.detail) == (False, True)
    assert caplog.text.count("Cannot read Docker") == 1


def test_frames_are_read_however_they_are_cut():
    frames = [(1, b"out "), (2, b"err\n"), (3, b"daemon\n"), (1, b""), (1, b"put\n")]
    data = b"".join(bytes([stream, 0, 0, 0]) + len(text).to_bytes(4) + text for stream, text in frames)
    for size in (1, 3, 8, 100):
        unframer = LogDemultiplexer(has_tty=False)
        lines = [line for start in range(0, len(data), size) for line in unframer.feed(data[start : start + size])]
        assert lines == [b"err", b"out put"]
