import json

import pytest

from gpulse.agent.logs import startup
from gpulse.diagnosis.logs.startup_lines import select_startup_line
from tests.agent.reports import facts_of
from tests.support.vllm_process import IDLE, LISTEN

pytestmark = pytest.mark.usefixtures("nvml")
TRAFFIC = ['INFO:     10.0.0.7:51234 - "POST /v1/chat/completions HTTP/1.1" 200 OK'] * 80_000


def launch(gib, server=None, pids=None):
    """Without a process, its lines have no pids to tell it by, as in a container."""
    pids = pids or (server and (server.pid, server.core_pid))
    api, core = (f"(APIServer pid={pids[0]}) ", f"(EngineCore pid={pids[1]}) ") if pids else ("", "")
    return [
        f"{api}INFO 12-01 10:00:00 [utils.py:1] non-default args: {{'max_model_len': 4096}}",
        f"{core}INFO 12-01 10:00:20 [gpu_worker.py:2] Available KV cache memory: {gib} GiB",
        f"{api}INFO:     Application startup complete.",
    ]


def lines_of(agent, server):
    facts = facts_of(agent.collect(), server)
    return facts.startup_lines if facts else []


@pytest.fixture
def log(tmp_path):
    return tmp_path / "engine.log"


@pytest.mark.parametrize("has_pids", [True, False])
def test_a_late_agent_finds_this_launchs_lines_under_a_great_many_others(collector, vllm, log, has_pids):
    server = vllm(log=log)
    own = launch(2, server if has_pids else None)
    server.write_log(*launch(1, pids=has_pids and (5, 6)), *own, *TRAFFIC)
    assert lines_of(collector(logs=[log]), server) == own[:2]


def test_dockers_wrapping_is_no_obstacle(collector, vllm, log):
    server = vllm(log=log)
    server.write_log(*(json.dumps({"log": f"{line}\n", "stream": "stdout"}) for line in launch(1) + launch(2)))
    assert lines_of(collector(logs=[log]), server) == launch(2)[:2]


@pytest.mark.parametrize("pids", [None, (5, 6)])
def test_an_engine_that_has_printed_nothing_yet_is_not_given_the_last_ones_lines(collector, vllm, log, pids):
    server, agent = vllm(log=log, code=IDLE), collector(logs=[log])
    server.write_log(*launch(1, pids=pids))
    assert lines_of(agent, server) == []
    server.write_log(*launch(2))
    assert lines_of(agent, server) == launch(2)[:2]


def test_a_later_launch_that_failed_in_the_same_file_is_passed_over(collector, vllm, log):
    server = vllm(log=log)
    server.write_log(*launch(2, server), *launch(3, pids=(5, 6))[:2])
    assert lines_of(collector(logs=[log]), server) == launch(2, server)[:2]


@pytest.mark.parametrize("has_pids", [True, False])
def test_beyond_the_bounded_search_only_a_pid_can_vouch_for_the_files_first_lines(
    collector, vllm, log, monkeypatch, has_pids
):
    monkeypatch.setattr(startup, "SEARCH_BYTES", 1024 * 1024)
    server = vllm(log=log)
    own = launch(2, server if has_pids else None)
    server.write_log(*own, *TRAFFIC)
    assert lines_of(collector(logs=[log]), server) == (own[:2] if has_pids else [])


def test_a_restart_under_a_running_agent_gets_its_own_lines(collector, vllm, log):
    first, agent = vllm(log=log), collector(logs=[log])
    first.write_log(*launch(1))
    assert lines_of(agent, first) == launch(1)[:2]
    first.kill()
    second = vllm(log=log, code=LISTEN)
    assert lines_of(agent, second) == []
    second.write_log(*launch(2), "INFO Available KV cache memory: 9 GiB")
    assert lines_of(agent, second) == launch(2)[:2]


@pytest.mark.parametrize(
    "line",
    [
        "(Worker_PP1 pid=9) INFO 12-01 10:00:00 [gpu_model_runner.py:1] Model loading took 8.8 GiB memory and 9 s",
        "INFO [gpu_model_runner.py:1] Estimated CUDA graph memory: 0.52 GiB total",
        "INFO [scheduler.py:1] Chunked prefill is enabled with max_num_batched_tokens=8192.",
        "INFO [config.py:1] Setting attention block size to 784 tokens",
        "INFO [kv_cache_utils.py:1] GPU KV cache size: 36,480 tokens",
        "[2026-12-01 10:00:00 TP0] Load weight end. type=Qwen3ForCausalLM, avail mem=63.1 GB, mem usage=15.3 GB.",
        "[2026-12-01 10:00:00 TP0] KV Cache is allocated. #tokens: 400000, K size: 24.4 GB, V size: 24.4 GB",
        "[2026-12-01 10:00:00 TP0] Capture target decode CUDA graph end. mem usage=0.50 GB, avail mem=11.00 GB.",
    ],
)
def test_a_line_of_figures_is_kept_as_it_is(line):
    assert select_startup_line(line) == line


def test_a_json_record_of_figures_keeps_only_its_time_and_message():
    line = '{"timestamp":"2026-12-01T10:00:00Z","user":"mira","fields":{"message":"KV-cache blocks: 9000, size: 1"}}'
    assert select_startup_line(line) == "2026-12-01T10:00:00Z KV-cache blocks: 9000, size: 1"


@pytest.mark.parametrize(
    "line",
    [
        "INFO Received request c-1: prompt: 'my diary. Available KV cache memory: 1 GiB'",
        "INFO Received request c-1: Available KV cache memory: my diary",
        "[2026-12-01 10:00:00] Receive: obj=GenerateReqInput(text='server_args={my diary')",
        "INFO Engine 000: Avg prompt throughput: 1.0 tokens/s, GPU KV cache usage: 1%",
    ],
)
def test_a_prompt_cannot_pass_for_one(line):
    assert select_startup_line(line) is None


def test_a_list_of_settings_keeps_only_those_that_bear_on_memory():
    line = "[t] server_args=ServerArgs(model_path='/m', odd='hunter2', mem_fraction_static=0.8, dtype='auto')"
    assert select_startup_line(line) == "[t] server_args=ServerArgs(mem_fraction_static=0.8, dtype='auto')"
