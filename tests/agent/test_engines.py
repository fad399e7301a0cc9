import os
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest

from gpulse.agent.command_line import display_name, parse_server_command
from gpulse.agent.process_table import REREAD_PER_SCAN, ProcessTable
from gpulse.agent.procfs import Process, ProcFs
from gpulse.protocol.report import Route
from tests.agent.reports import engine_of, exit_of
from tests.support.nvml import card
from tests.support.services import running, wait_for
from tests.support.vllm_process import IDLE, LISTEN

pytestmark = pytest.mark.usefixtures("nvml")
FORK = "import os, signal\nif not os.fork(): signal.pause()\n" + LISTEN


def process(command, name="python"):
    return Process(2, 1, 2, 0, name, False, tuple(shlex.split(command)))


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve m",
        "'vllm serve m'",
        "/opt/venv/bin/python3.12 /opt/venv/bin/vllm serve m",
        "python -u -X importtime -W ignore -m vllm.entrypoints.openai.api_server m",
        "python -um vllm.entrypoints.cli.main serve m",
        "python /src/vllm/entrypoints/openai/api_server.py m",
    ],
)
def test_each_way_to_start_the_server_is_recognised(command):
    assert list(parse_server_command(process(command)).arguments) == ["m"]


@pytest.mark.parametrize(
    "command",
    [
        "sh -c 'vllm serve m'",
        "/bin/bash /usr/local/bin/vllm serve m",
        "uv run vllm serve m",
        "docker run image vllm serve m",
        "grep vllm serve",
        "vim vllm/entrypoints/openai/api_server.py",
        "python bin/vllm bench serve --model m",
        "python bin/vllm serve --help=all",
        "python launcher.py vllm serve m",
        "python -c 'import os' -m vllm.entrypoints.openai.api_server",
        "python -m",
        "''",
    ],
)
def test_a_command_that_only_mentions_the_server_is_not_an_engine(command):
    assert parse_server_command(process(command)) is None


@pytest.mark.parametrize(
    ("command", "kernel_name", "name"),
    [
        ("/usr/bin/python3 -m ipykernel_launcher -f key.json", "python3", "python3 ipykernel_launcher"),
        ("python -c secret", "python", "python"),
        ("'ray::Actor.run secret'", "ray::Actor.run", "ray::Actor.run"),
        ("'/opt/a-long-program-name --key /a/secret'", "a-long-program-", "a-long-program-name"),
        ("secret", "worker", "worker"),
    ],
)
def test_a_process_is_named_without_its_arguments(command, kernel_name, name):
    assert display_name(process(command, kernel_name)) == name


def test_an_engine_is_described_and_owns_its_processes_on_the_gpu(nvml, collector, vllm):
    server = vllm("--gpu_memory_utilization=0.8", "-tp", "2", env={"CUDA_VISIBLE_DEVICES": "0,1"})
    nvml.set_gpus([card(processes=[(server.core_pid, 60000), (os.getpid(), 500)])])
    report = collector().collect()
    engine = engine_of(report, server)
    assert (engine.model, engine.version, engine.flags_complete) == ("org/model", "0.32.0", True)
    assert engine.flags.items() >= {"gpu-memory-utilization": "0.8", "tensor-parallel-size": "2"}.items()
    assert engine.environment["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert (engine.port, engine.listening, engine.own_network) == (server.port, True, False)
    assert engine.routes == [Route(host="127.0.0.1", port=server.port)]
    assert engine.started_at == pytest.approx(psutil.Process(server.pid).create_time(), abs=0.01)
    assert engine.user == psutil.Process().username()
    core, stranger = report.gpus[0].processes
    assert (core.name, core.engine_id, stranger.engine_id) == ("VLLM::EngineCore", engine.id, None)
    assert engine_of(collector().collect(), server).id == engine.id


def test_an_engine_is_reported_before_it_listens_or_holds_memory(nvml, collector, vllm):
    nvml.set_gpus([])
    launcher = ["-m", "vllm.entrypoints.openai.api_server", "--model", "org/other"]
    default, waiting = vllm(port=False, code=IDLE, version=None), vllm(code=IDLE, launcher=launcher)
    report = collector().collect()
    assert (engine_of(report, default).port, engine_of(report, default).version) == (8000, None)
    assert engine_of(report, default).routes[0].port == 8000
    assert (engine_of(report, waiting).model, engine_of(report, waiting).listening) == ("org/other", False)


def test_a_port_that_another_engine_holds_is_not_this_ones(collector, vllm):
    first = vllm()
    second = vllm(port=first.port, code=IDLE)
    report = collector().collect()
    assert (engine_of(report, first).listening, engine_of(report, second).listening) == (True, False)


def test_a_port_that_the_engine_closes_is_seen_to_close(collector, vllm):
    close = "import signal\nsignal.signal(signal.SIGUSR1, lambda *_: listener.close())\n"
    server, agent = vllm(code=close + LISTEN.partition("while")[0] + "while True: signal.pause()"), collector()
    assert [engine_of(agent.collect(), server).listening for _ in range(2)] == [True, True]
    os.kill(server.pid, signal.SIGUSR1)
    wait_for(lambda: engine_of(agent.collect(), server).listening is False, "the port to close")


def test_a_wrapper_a_fork_and_an_untitled_worker_make_one_engine(nvml, collector, vllm):
    server = vllm(code=FORK, title="python -c from multiprocessing.spawn", wrapper=["sh", "-c", '"$@"; true', "sh"])
    family = [child.pid for child in psutil.Process(server.pid).children()]
    nvml.set_gpus([card(processes=[(pid, 100) for pid in family])])
    report = collector().collect()
    [engine] = [engine for engine in report.engines if engine.port == server.port]
    assert engine.pid == server.pid != server.process.pid
    assert [process.engine_id for process in report.gpus[0].processes] == [engine.id] * 2


@pytest.mark.parametrize("seen_alive", [True, False])
def test_the_orphans_of_a_dead_engine_are_strangers(nvml, collector, vllm, seen_alive):
    server, agent = vllm(code=FORK), collector()
    orphans = [child.pid for child in psutil.Process(server.pid).children()]
    nvml.set_gpus([card(processes=[(pid, 100) for pid in orphans])])
    if seen_alive:
        assert engine_of(agent.collect(), server)
    os.kill(server.pid, signal.SIGKILL)
    wait_for(lambda: psutil.Process(server.pid).status() == "zombie", "the root to die")
    report = agent.collect()
    assert not [engine for engine in report.engines if engine.port == server.port or engine.pid == os.getpid()]
    assert [(bool(process.name), process.engine_id) for process in report.gpus[0].processes] == [(True, None)] * 2


def test_vllm_inside_another_program_is_an_engine_whose_flags_are_unknown(collector, vllm):
    server, agent = vllm(launcher=["-m", "my_app"]), collector()
    engine = engine_of(agent.collect(), server)
    assert (engine.flags, engine.flags_complete, engine.version, engine.port) == ({}, False, "0.32.0", server.port)
    os.kill(server.core_pid, signal.SIGKILL)
    assert exit_of(agent, server).engine.id == engine.id
    assert engine_of(agent.collect(), server) is None


def test_a_config_file_gives_flags_and_the_command_line_wins(collector, vllm, tmp_path):
    config = "max_num_seqs: &n 4\nseed: *n\ngpu-memory-utilization: 0.7\nenforce-eager: on\nserved-model-name: [a, b]"
    (tmp_path / "real.yaml").write_text(config)
    (tmp_path / "serve.yaml").symlink_to(tmp_path / "real.yaml")
    server = vllm("--config", "serve.yaml", "--max-num-seqs", "8")
    engine = engine_of(collector().collect(), server)
    wanted = {"max-num-seqs": "8", "gpu-memory-utilization": "0.7", "enforce-eager": "true", "served-model-name": "a b"}
    assert engine.flags.items() >= (wanted | {"seed": "4"}).items()
    assert engine.flags_complete


def test_a_config_file_that_cannot_be_trusted_leaves_the_flags_incomplete(collector, vllm, tmp_path):
    aliases = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))
    for name, content in {"broken": "a: [", "list": "- 1", "alias": aliases, "edited": "seed: 1"}.items():
        (tmp_path / f"{name}.yaml").write_text(content)
    os.mkfifo(tmp_path / "pipe.yaml")
    os.utime(tmp_path / "edited.yaml", (time.time() + 600,) * 2)
    servers = [vllm("--config", f"{name}.yaml") for name in ("missing", "broken", "list", "alias", "pipe", "edited")]
    report = collector().collect()
    assert [engine_of(report, server).flags_complete for server in servers] == [False] * 6


def test_the_version_comes_from_the_scripts_prefix_or_else_from_the_log(collector, vllm, tmp_path):
    installed, upgraded = vllm(version="0.11.0+cu128", env={"PYTHONPATH": ""}), vllm(version="0.35.0")
    os.utime(next(upgraded.prefix.rglob("*.dist-info")), (time.time() + 600,) * 2)
    agent = collector(logs=[upgraded.log])
    report = agent.collect()
    assert (engine_of(report, installed).version, engine_of(report, upgraded).version) == ("0.11.0+cu128", None)
    upgraded.write_log("INFO 12-25 09:05:11 [api_server.py:1] vLLM API server version 0.10.2")
    assert engine_of(agent.collect(), upgraded).version == "0.10.2"


def test_a_shell_that_execs_the_server_later_is_noticed(collector, vllm, stack):
    script = vllm(code=IDLE).prefix / "bin/vllm"
    command = ["sh", "-c", 'read line; exec "$@"', "sh", sys.executable, script, "serve", "late/model"]
    shell, agent = stack.enter_context(running(command, stdin=subprocess.PIPE)), collector()
    for _ in range(6):
        assert engine_of(agent.collect(), shell) is None
    shell.stdin.close()
    assert wait_for(lambda: engine_of(agent.collect(), shell), "the engine").model == "late/model"


def test_a_scan_of_thousands_of_processes_rereads_only_a_few(tmp_path):
    class CountingProc(ProcFs):
        reads = []

        def pids(self):
            return set(range(1, 5001))

        def process(self, pid):
            self.reads.append(pid)
            return Process(pid, 0, pid, 0, "idle", False, ("idle",))

    proc = CountingProc(tmp_path)
    table = ProcessTable(proc)
    table.scan([])
    proc.reads.clear()
    table.scan([4000])
    assert 4000 in proc.reads
    assert len(proc.reads) <= REREAD_PER_SCAN + 1
    for _ in range(5000 // REREAD_PER_SCAN):
        table.scan([])
    assert len(set(proc.reads)) == 5000
