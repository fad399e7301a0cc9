import subprocess
import sys

import psutil
import pytest

from gpulse.agent.command_line import parse_server_command
from gpulse.protocol.report import Route
from tests.agent.reports import engine_of, exit_of, facts_of
from tests.agent.test_engines import process
from tests.agent.test_orphans import flags, hold, kill_only
from tests.support.services import wait_for
from tests.support.vllm_process import IDLE, VllmProcess

pytestmark = pytest.mark.usefixtures("nvml")
SGLANG = ["-m", "sglang.launch_server", "--model-path", "org/model"]


class OtherProcess(VllmProcess):
    def _install(self, script, version):
        packages = super()._install(script, version)
        for name in ("sglang", "sglang-1.0.1.dist-info", "text_generation_server-2.0.5.dev0.dist-info"):
            (packages / name).mkdir()
        (packages / "sglang/launch_server.py").write_text(script)
        (self.prefix.parent / "text-generation-launcher").write_text(script)
        (self.prefix.parent / "text-generation-server").write_text("import signal; signal.pause()")
        return packages


@pytest.fixture
def start(stack, tmp_path):
    return lambda *flags, **options: stack.enter_context(OtherProcess(tmp_path, *flags, **options))


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        ("python3 -m sglang.launch_server --model-path m", "sglang"),
        ("python /venv/bin/sglang serve m", "sglang"),
        ("/usr/local/bin/text-generation-launcher --model-id m", "tgi"),
        ("python -m sglang.bench_serving --backend sglang", None),
        ("python -m sglang_router.launch_router", None),
        ("docker run ghcr.io/huggingface/text-generation-inference text-generation-launcher", None),
        ("text-generation-launcher --version", None),
        ("text-generation-router --port 80", None),
    ],
)
def test_only_their_servers_are_recognised(command, kind):
    server = parse_server_command(process(command))
    assert (server and server.kind) == kind


def test_sglang_is_reported_with_its_own_flags_version_and_lines(nvml, collector, start):
    server = start("--mem-frac", "0.8", "--api-key", "hunter2", launcher=SGLANG, title="sglang::scheduler_TP0")
    figures = "[2026-12-01 10:00:09] max_total_num_tokens=9000, available_gpu_mem=9.50 GB"
    server.write_log("[2026-12-01 10:00:00] server_args={'api_key': 'hunter2', 'tp_size': 1}", figures)
    hold(nvml, server.core_pid)
    agent = collector(logs=[server.log])
    report = agent.collect()
    engine = engine_of(report, server)
    assert (engine.kind, engine.version, engine.model, engine.listening) == ("sglang", "1.0.1", "org/model", True)
    assert (engine.flags["mem-fraction-static"], report.gpus[0].processes[0].engine_id) == ("0.8", engine.id)
    assert facts_of(report, server).startup_lines == ["[2026-12-01 10:00:00] server_args={'tp_size': 1}", figures]
    assert "hunter2" not in report.model_dump_json()
    server.kill()
    assert exit_of(agent, server).engine.kind == "sglang"


def test_sglang_defaults_to_port_30000_on_loopback_and_a_later_node_serves_nothing(collector, start):
    first, second = (start(*flags, launcher=SGLANG, port=False, code=IDLE) for flags in ([], ["--node-rank", "1"]))
    report = collector().collect()
    assert engine_of(report, first).routes == [Route(host="127.0.0.1", port=30000)]
    assert engine_of(report, second).routes == []


@pytest.mark.parametrize(("variables", "port"), [({"PORT": ""}, 3000), ({"PORT": "3456"}, 3456)])
def test_tgi_takes_its_flags_from_variables_too(collector, start, variables, port):
    variables |= {"MODEL_ID": "org/model", "CUDA_MEMORY_FRACTION": "0.5", "NUM_SHARD": "4", "API_KEY": "hunter2"}
    server = start("--num-shard", "2", launcher=["text-generation-launcher"], port=False, code=IDLE, env=variables)
    engine = engine_of(collector().collect(), server)
    assert (engine.kind, engine.version, engine.model, engine.port) == ("tgi", None, "org/model", port)
    assert (engine.flags["cuda-memory-fraction"], engine.flags["num-shard"]) == ("0.5", "2")
    assert "hunter2" not in engine.model_dump_json()


def test_a_tgi_shard_is_an_orphan_without_its_launcher_unless_someone_ran_it_alone(
    nvml, collector, start, stack, tmp_path
):
    shard = [sys.executable, "text-generation-server", "serve", "org/model"]
    code = f"subprocess.Popen({[*shard, '--json-output']}, process_group=0)\nready()"
    server = start(launcher=["text-generation-launcher"], port=False, title="router", code=code)
    [child] = [child for child in psutil.Process(server.pid).children() if child.pid != server.core_pid]
    stack.callback(child.kill)
    alone = stack.enter_context(subprocess.Popen(shard, cwd=tmp_path))
    stack.callback(alone.kill)
    wait_for(lambda: "serve" in psutil.Process(alone.pid).cmdline(), "the shard to start")
    hold(nvml, child.pid, alone.pid)
    kill_only(server.pid)
    assert sorted(flags(collector())) == [False, True]
