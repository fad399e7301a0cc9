import os
import signal

import pytest

from tests.agent.reports import engine_of, exit_of
from tests.support.nvml import MIB, card
from tests.support.services import wait_for
from tests.support.vllm_process import IDLE, LISTEN

pytestmark = pytest.mark.usefixtures("nvml", "only_our_processes")

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
BANNER = "INFO 12-25 09:05:11 [api_server.py:1] vLLM API server version 0.10.2"
PLATFORM = "INFO 12-25 09:05:01 [__init__.py:1] Automatically detected platform cuda."


def printing(*lines):
    return "".join(f"print({line!r})\n" for line in lines) + LISTEN


def append(path, *lines):
    with path.open("a") as file:
        file.writelines(f"{line}\n" for line in lines)


def test_an_exit_holds_the_last_lines_and_who_held_the_gpu_before(nvml, collector, vllm):
    server = vllm()
    agent = collector(logs=[server.log])
    nvml.set_gpus([card("GPU-a", processes=[(server.core_pid, 60000), (os.getpid(), 20000)]), card("GPU-b")])
    engine = engine_of(agent.collect(), server)
    os.kill(server.core_pid, signal.SIGKILL)
    nvml.set_gpus([card("GPU-a", processes=[(os.getpid(), 20000)]), card("GPU-b")])
    agent.collect()
    with server.log.open("ab") as log:
        log.write(b"\x1b[1;36mfailed\x1b[0m \xff\n 10%|#| 1/9 [00:01]\rerror 90%|#| 8/9\n" + OOM.encode())
    server.kill()
    event = exit_of(agent, server)
    assert (event.engine.id, event.was_ready, event.log_path) == (engine.id, True, str(server.log))
    assert event.log_lines == ["failed [removed]", "error 90%|#| 8/9", OOM]
    [before] = event.cards
    assert (before.uuid, before.memory_used_bytes) == ("GPU-a", 80000 * MIB)
    assert [process.engine_id for process in before.processes] == [engine.id, None]
    assert event in agent.collect().events


@pytest.mark.parametrize("restart", ["append", "truncate", "rotate"])
def test_a_fast_restart_leaves_each_launch_its_own_lines(collector, vllm, tmp_path, restart):
    log, agent = tmp_path / "vllm.log", collector(logs=[tmp_path / "*.log"])
    agent.collect()
    old = vllm(log=log, code=printing(BANNER))
    engine = engine_of(agent.collect(), old)
    old.write_log(OOM)
    if restart == "truncate":
        watcher = agent._tracker._logs
        wait_for(lambda: watcher.marks(engine.id)[0].offset == log.stat().st_size, "a look between two reports")
    old.kill()
    if restart == "truncate":
        log.write_text("")
    elif restart == "rotate":
        log.rename(tmp_path / "vllm.log.1")
    lines = [PLATFORM, "the new launch " * 20]
    new = vllm(log=log, code=printing(*lines))
    assert exit_of(agent, old).log_lines == [BANNER, OOM]
    new.write_log("terminated")
    new.kill()
    assert exit_of(agent, new).log_lines == [*map(str.rstrip, lines), "terminated"]


def test_an_earlier_launchs_oom_is_not_blamed_on_the_one_found_at_start(collector, vllm, tmp_path):
    log = tmp_path / "vllm.log"
    append(log, BANNER, OOM)
    server = vllm(log=log, code=f"print({PLATFORM!r})\n{IDLE}")
    agent = collector(logs=[log])
    agent.collect()
    server.kill()
    event = exit_of(agent, server)
    assert (event.log_lines, event.was_ready) == ([PLATFORM], False)


def test_an_oom_under_the_engines_own_pid_counts_though_it_came_before_the_agent(collector, vllm):
    server = vllm()
    server.write_log(line := f"(EngineCore pid={server.core_pid}) {OOM}")
    agent = collector(logs=[server.log])
    agent.collect()
    server.kill()
    assert exit_of(agent, server).log_lines == [line]


def test_an_engine_that_ended_while_the_agent_was_away_is_reported(nvml, collector, vllm):
    old = vllm(code=printing(BANNER))
    nvml.set_gpus([card("GPU-a", processes=[(old.core_pid, 60000)])])
    agent = collector(logs=[old.log])
    agent.collect()
    agent.close()
    old.write_log(OOM)
    old.kill()
    new = vllm(log=old.log, code=printing(PLATFORM))
    agent = collector(logs=[old.log])
    event = exit_of(agent, old)
    assert (event.log_lines, [before.uuid for before in event.cards]) == ([BANNER, OOM], ["GPU-a"])
    new.kill()
    assert exit_of(agent, new).log_lines == [PLATFORM]


def test_piped_logs_are_bound_by_pid_or_port_and_may_appear_later(collector, vllm, tmp_path):
    by_pid, by_port, without = vllm(), vllm(), vllm()
    agent = collector(logs=[tmp_path / "*.txt"])
    agent.collect()
    append(tmp_path / "a.txt", f"(EngineCore pid={by_pid.core_pid}) {OOM}")
    append(tmp_path / "b.txt", f"Starting vLLM API server 0 on http://0.0.0.0:{by_port.port}")
    append(tmp_path / "c.txt", OOM)
    append(tmp_path / "d.txt", OOM)
    for server in (by_pid, by_port, without):
        server.kill()
    paths = [exit_of(agent, server).log_path for server in (by_pid, by_port, without)]
    assert paths == [str(tmp_path / "a.txt"), str(tmp_path / "b.txt"), None]


def test_the_one_file_that_grew_is_the_lone_engines_and_is_followed_through_rotation(collector, vllm, tmp_path):
    append(tmp_path / "stale.txt", OOM)
    agent = collector(logs=[tmp_path / "*.txt"])
    agent.collect()
    server = vllm()
    append(tmp_path / "live.txt", "one")
    agent.collect()
    (tmp_path / "live.txt").rename(tmp_path / "live.old")
    append(tmp_path / "live.txt", "two")
    agent.collect()
    server.kill()
    assert exit_of(agent, server).log_lines == ["one", "two"]


def test_an_engine_with_no_log_is_not_given_a_neighbours_or_a_successors(collector, vllm, tmp_path):
    silent, neighbour = vllm(), vllm(log=tmp_path / "neighbour.txt")
    agent = collector(logs=[tmp_path / "*.txt"])
    agent.collect()
    neighbour.write_log(OOM)
    silent.kill()
    vllm(log=tmp_path / "successor.txt", port=silent.port, code=printing(f"'port': {silent.port}", OOM))
    event = exit_of(agent, silent)
    assert (event.log_path, event.log_lines) == (None, [])


def test_engines_that_share_a_file_get_only_the_lines_with_their_pids(collector, vllm):
    first = vllm()
    second, agent = vllm(log=first.log), collector(logs=[first.log])
    agent.collect()
    first.write_log(
        f"(EngineCore pid={second.core_pid}) {OOM}", OOM, own := f"(APIServer pid={first.pid}) Shutting down"
    )
    first.kill()
    assert exit_of(agent, first).log_lines == [own]


def test_no_secret_or_prompt_is_anywhere_in_a_report_or_the_state_directory(nvml, collector, vllm, tmp_path):
    (tmp_path / "serve.yaml").write_text("hf-token: LEAK1\nchat-template: LEAK2\nmax-num-seqs: 3")
    flags = ["--api-key", "LEAK3", "LEAK4", "--config", "serve.yaml", "--kv-transfer-config", '{"pw": "LEAK5"}']
    server = vllm(*flags, model="s3://u:LEAK6@bucket/m?sig=LEAK7", env={"VLLM_API_KEY": "LEAK8", "OTHER": "LEAK9"})
    nvml.set_gpus([card(processes=[(server.pid, 500), (server.core_pid, 60000)])])
    agent = collector(logs=[server.log])
    first = agent.collect()
    saved = (tmp_path / "state/engines.json").read_text()
    server.write_log(
        "non-default args: {'api_key': ['LEAK3', 'LEAK4'], 'max_num_seqs': 3}",
        f"Received request 1: prompt: '{'LEAK ' * 50_000}', prompt_token_ids: [1]",
        '{"log":"Request 2 details: prompt: \'LEAK","stream":"stdout"}',
        '{"log":"LEAK in the second part\'\\n","stream":"stdout"}',
        OOM,
    )
    server.kill()
    event = exit_of(agent, server)
    assert event.log_lines[1:] == ["[...]", OOM]
    assert event.engine.flags["max-num-seqs"] == "3"
    assert "LEAK" not in first.model_dump_json() + agent.collect().model_dump_json() + saved


def test_a_first_error_of_any_kind_is_kept_behind_long_tracebacks_but_not_one_that_was_survived(collector, vllm):
    server = vllm()
    agent = collector(logs=[server.log])
    engine_of(agent.collect(), server)
    survived, root = "ValueError: a bad request", "RuntimeError: CUDA error: an illegal memory access was encountered"
    server.write_log(survived, *["Avg generation throughput: 9.0 tokens/s"] * 20, root, *["  File worker.py"] * 400)
    server.kill()
    lines = exit_of(agent, server).log_lines
    assert (root in lines, survived in lines) == (True, False)
