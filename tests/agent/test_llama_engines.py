"""llama.cpp and Ollama are played by real process trees with their command lines. tests/real runs the real ones."""

import os
import signal
import sys

import httpx
import psutil
import pytest

from gpulse.agent.command_line import parse_server_command
from gpulse.agent.engines import describe, network, runners
from gpulse.agent.logs.runner_crashes import RunnerLog
from gpulse.agent.procfs import ProcFs
from gpulse.diagnosis.launch import Launch, format_command
from gpulse.diagnosis.launch.llama import ollama_address
from gpulse.protocol.report import Route
from tests.agent.reports import engine_of, exit_of
from tests.agent.supervised import supervised_exits
from tests.agent.test_engines import process
from tests.agent.test_orphans import flags, hold, kill_only
from tests.support.docker_daemon import DockerDaemon
from tests.support.journal import Journal
from tests.support.services import free_port, wait_for
from tests.support.vllm_process import VllmProcess

pytestmark = pytest.mark.usefixtures("nvml", "only_our_processes")
# /load starts a runner, /unload ends it, and /crash collects a runner that was killed but keeps its model listed.
SERVER = """
import http.server, json
core.kill(), core.wait()
runners, models = [], []
class Handler(http.server.BaseHTTPRequestHandler):
    log_message = lambda *_: None
    def do_GET(self):
        has_failed = len(models) > sum(runner.returncode is None for runner in runners)
        data = [{"id": "blob", "status": {"failed": has_failed}}, {"id": "old", "status": {"failed": True}}]
        body = {"models": models, "data": data, "version": "0.24.0"}
        if self.path == "/load":
            runners.append(subprocess.Popen(RUNNER, executable=sys.executable))
            models.append({"name": f"model-{len(runners)}"})
            body = runners[-1].pid
        elif self.path in ("/unload", "/crash"):
            runners[-1].kill(), runners[-1].wait()
            self.path == "/unload" and models.pop()
        self.send_response(200), self.end_headers(), self.wfile.write(json.dumps(body).encode())
server = http.server.HTTPServer((HOST, int(os.environ["TEST_PORT"])), Handler)
ready()
server.serve_forever()
"""
STARTING = 'time=2027-01-02T08:20:43.332Z level=INFO source=server.go:433 msg="starting runner" cmd="ollama runner"'
STARTED = 'time=2027-01-02T08:20:43.943Z level=INFO source=server.go:1432 msg="llama runner started in 0.61 seconds"'
TERMINATED = 'time=2027-01-02T08:20:49.001Z level=ERROR source=server.go:316 msg="llama runner terminated" error='
GONE = 'time=2027-01-02T08:20:50.900Z level=WARN source=server.go:1305 msg="llama runner process no longer running"'
PROMPT = 'time=2027-01-02T08:20:44.001Z level=DEBUG source=routes.go:1 msg="chat request" prompt="my diagnosis is gout"'
STOPPING = "0.01.317.941 I srv    operator(): stopping model instance name=chat"
EXITED = "0.01.377.566 I srv    operator(): instance name=chat exited with status"
DUMP = ["goroutine 1 [idle]:", "runtime.futex(0x55, 0x80)", "\truntime/sys_linux_amd64.s:569 +0x21", "rip    0x55"] * 80


class LlamaProcess(VllmProcess):
    def _install(self, script, version):
        packages = super()._install(script, version)
        for name in ("ollama", "llama-server"):
            (self.prefix.parent / name).write_text(script)
        (self.prefix.parent / "runner").write_text("import signal; signal.pause()")
        return packages

    def get(self, path):
        return httpx.get(f"http://127.0.0.1:{self.port}{path}", trust_env=False).json()


@pytest.fixture
def start(stack, tmp_path):
    def start(program, *arguments, env=None, **options):
        port, runner = free_port(), [program, "runner", "--model", "blob"]
        launcher = ["ollama", "serve"] if program == "ollama" else [program, "--port", port]
        variables = {"TEST_PORT": str(port), "OLLAMA_HOST": f"127.0.0.1:{port}", "PYTHONHOME": sys.base_prefix}
        code = f"RUNNER = {runner}{SERVER}"
        made = LlamaProcess(
            tmp_path, *arguments, launcher=launcher, port=False, code=code, env=variables | (env or {}), **options
        )
        made.port = port
        return stack.enter_context(made)

    return start


def exits_after(agent, scans=3):
    return [event for event in [agent.collect() for _ in range(scans)][-1].events if event.kind == "engine-exit"]


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        ("/app/llama-server -m a.gguf", "llama.cpp"),
        ("python3 -m llama_cpp.server --model a.gguf", "llama-cpp-python"),
        ("/usr/local/bin/ollama serve", "ollama"),
        ("ollama start", "ollama"),
        ("ollama run serve", None),
        ("ollama runner --model blob", None),
        ("llama-server --list-devices", None),
        ("llama-cli -m a.gguf", None),
        ("tail -f llama-server", None),
        ("vllm start", None),
    ],
)
def test_only_their_servers_are_recognised(command, kind):
    server = parse_server_command(process(command))
    assert (server and server.kind) == kind


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("", ("127.0.0.1", 11434)),
        ("0.0.0.0", ("0.0.0.0", 11434)),
        (":9000", ("", 9000)),
        ('"http://10.0.0.5"', ("10.0.0.5", 80)),
        ("[::1]:9000/path", ("::1", 9000)),
        ("::", ("::", 11434)),
        ("host:99999", ("", 11434)),
    ],
)
def test_ollama_host_is_read_in_each_of_its_forms(text, address):
    assert ollama_address({"OLLAMA_HOST": text}) == address


def test_llama_server_is_reported_with_its_settings_and_without_its_keys(nvml, collector, start, tmp_path):
    (tmp_path / "keys").write_text("filekey\n")
    secrets = ["--api-key", "-dashkey,listkey", "-hft", "hubkey", "--api-key-file", "keys", "-p", "- a prompt"]
    variables = {"LLAMA_API_KEY": "variablekey", "LLAMA_ARG_CTX_SIZE": "4096", "LLAMA_ARG_MODEL": "other.gguf"}
    server = start("llama-server", "-m", "/models/a.gguf", "-ngl", "-1", "--jinja", *secrets, env=variables)
    hold(nvml, server.pid)
    agent = collector(logs=[server.log])
    report = agent.collect()
    engine = engine_of(report, server)
    assert (engine.routes, engine.listening) == ([Route(host="127.0.0.1", port=server.port)], True)
    assert report.gpus[0].processes[0].engine_id == engine.id
    launch = Launch(engine.model, engine.flags, engine=engine.kind)
    assert format_command(launch).startswith(
        "llama-server --model /models/a.gguf --api-key '[removed]' --ctx-size 4096"
    )
    assert (launch.served_names, engine.flags["n-gpu-layers"], engine.flags["jinja"]) == (["a.gguf"], "-1", "true")
    server.write_log("CUDA error: out of memory")
    server.kill()
    event = exit_of(agent, server)
    assert (event.log_lines, event.runner, event.stopped_on_purpose) == (["CUDA error: out of memory"], None, None)
    sent = report.model_dump_json() + event.model_dump_json()
    assert not [word for word in ("dashkey", "listkey", "hubkey", "filekey", "variablekey", "a prompt") if word in sent]


@pytest.mark.parametrize("program", ["ollama", "llama-server"])
def test_a_runner_holds_the_gpu_for_its_server_and_unloading_it_is_no_event(nvml, collector, start, program):
    server, agent = start(program), collector()
    for _ in range(2):
        hold(nvml, server.get("/load"))
        report = agent.collect()
        assert [engine.id for engine in report.engines] == [report.gpus[0].processes[0].engine_id]
        server.get("/unload")
    assert (exits_after(agent), agent.collect().activity) == ([], None)


def test_a_runner_that_ollama_still_lists_has_crashed(collector, start):
    server, agent = start("ollama"), collector()
    runner = server.get("/load")
    wait_for(lambda: engine_of(agent.collect(), server).version == "0.24.0", "its version")
    server.get("/crash")
    [event] = exits_after(agent, 5)
    assert (event.engine.pid, event.runner.pid, event.runner.is_unnoticed) == (server.pid, runner, True)


def test_a_runner_whose_model_the_router_marks_as_failed_has_crashed(collector, start):
    server, agent = start("llama-server"), collector()
    runner = server.get("/load")
    agent.collect()
    server.get("/crash")
    [event] = exits_after(agent, 5)
    assert (event.runner.pid, event.runner.is_unnoticed) == (runner, False)


@pytest.mark.parametrize("program", ["ollama", "llama-server"])
def test_a_runner_that_no_scan_saw_has_crashed_once_if_its_server_newly_says_so(collector, start, program, monkeypatch):
    monkeypatch.setattr(runners, "_SAME_CRASH_SECONDS", 0)
    server, agent = start(program), collector()
    agent.collect()
    for ending, total in [("/unload", 0), ("/crash", 1), ("/unload", 1)]:
        server.get("/load")
        server.get(ending)
        assert [event.runner.pid for event in exits_after(agent)] == [None] * total


def test_a_runner_that_the_router_never_collects_has_crashed_even_if_no_scan_saw_it_alive(collector, start):
    server, agent = start("llama-server"), collector()
    os.kill(runner := server.get("/load"), signal.SIGKILL)
    [event] = wait_for(lambda: exits_after(agent, 5), "its exit")
    assert (event.runner.pid, event.exit_code) == (runner, 137)


def test_a_runner_that_dies_between_scans_is_found_in_the_log_and_does_not_explain_a_later_exit(collector, start):
    server = start("ollama")
    agent = collector(logs=[server.log])
    agent.collect()
    crash = ["CUDA error: out of memory", "SIGABRT: abort", *DUMP, f'{TERMINATED}"exit status 2"']
    server.write_log(STARTING, STARTED, PROMPT, *crash, GONE, STARTING, *["load_tensors: layer 1"] * 300)
    [event] = exits_after(agent)
    assert (event.runner.pid, event.was_ready, "gout" in event.model_dump_json()) == (None, True, False)
    assert "CUDA error: out of memory" in event.log_lines
    server.kill()
    assert [event.log_lines for event in exits_after(agent) if not event.runner] == [[]]


@pytest.mark.parametrize(
    ("kind", "lines", "count"),
    [
        ("ollama", [f'{TERMINATED}"signal: killed"'], 0),
        ("ollama", [PROMPT + GONE.replace('"', '\\"')], 0),
        ("llama.cpp", ["panic: a line of a prompt"], 0),
        ("llama.cpp", [STOPPING, f"{EXITED} 9", f"{EXITED} 0"], 0),
        (
            "llama.cpp",
            ["[33413] 0.00.087.061 E srv          main: exiting due to model loading error", f"{EXITED} 1"],
            1,
        ),
        ("llama.cpp", [STOPPING, f"{EXITED} 0", f"{EXITED} 1"], 1),
        ("ollama", [f'{TERMINATED}"exit status 2"', GONE, STARTING, GONE], 2),
    ],
)
def test_only_a_crash_is_taken_from_the_log(kind, lines, count):
    log = RunnerLog(kind)
    for line in lines:
        log.add(line, 0)
    assert len(log.take_crashes(expects_one=False, now=0)) == count


def test_a_runner_is_an_orphan_without_ollama(nvml, collector, start, monkeypatch):
    server = start("ollama")
    hold(nvml, runner := server.get("/load"))
    kill_only(server.pid)
    monkeypatch.setattr(ProcFs, "pids", lambda _: {runner, psutil.Process(runner).ppid()})
    assert flags(collector()) == [True]


def test_ollama_under_another_user_is_found_at_its_default_port(collector, start, monkeypatch):
    server = start("ollama")
    monkeypatch.setattr(ProcFs, "environment", lambda *_: {})
    monkeypatch.setattr(network, "sockets_of", lambda *_: None)
    monkeypatch.setattr(describe, "OLLAMA_PORT", server.port)
    engine = engine_of(collector().collect(), server)
    assert (engine.flags_complete, engine.routes) == (False, [Route(host="127.0.0.1", port=server.port)])


def test_a_server_that_llama_swap_stops_was_stopped_on_purpose(collector, start, tmp_path):
    (tmp_path / "llama-swap").symlink_to("/bin/sh")
    server, agent = start("llama-server", wrapper=[tmp_path / "llama-swap", "-c", '"$@"; :', "sh"]), collector()
    agent.collect()
    server.kill()
    assert exit_of(agent, server).stopped_on_purpose


def test_a_container_that_dies_before_a_scan_is_known_from_docker(collector, stack, monkeypatch):
    daemon = stack.enter_context(DockerDaemon())
    monkeypatch.setenv("DOCKER_HOST", daemon.host)
    agent = collector(docker=True)
    agent.collect()
    command = ["-m", "/models/a.gguf", "--api-key", "hunter2"]
    container = daemon.create(
        image="ghcr.io/ggml-org/llama.cpp:server", entrypoint=["/app/llama-server"], command=command
    )
    container.start("CUDA error: out of memory")
    container.die(1)
    [event] = supervised_exits(agent, 1)
    assert (event.engine.kind, event.engine.model, event.engine.port) == ("llama.cpp", "/models/a.gguf", 8080)
    assert event.log_lines == ["CUDA error: out of memory"] and "hunter2" not in event.model_dump_json()


def test_a_runners_crash_is_read_from_the_journal_of_ollamas_service(collector, start, tmp_path, monkeypatch):
    journal, server = Journal(tmp_path / "bin", "ollama.service"), start("ollama")
    monkeypatch.setenv("PATH", f"{journal.folder}{os.pathsep}{os.environ['PATH']}")
    journal.start(STARTING, "SIGSEGV: a crash from before the agent", pid=server.pid, command="/usr/bin/ollama serve")
    agent = collector(journal_units=["ollama"])
    assert exits_after(agent) == []
    journal.print(STARTING, "CUDA error: out of memory", f'{TERMINATED}"exit status 2"')
    [event] = wait_for(lambda: exits_after(agent, 1), "its exit")
    assert (event.engine.pid, event.was_ready, bool(event.runner)) == (server.pid, False, True)
    assert "CUDA error: out of memory" in event.log_lines
