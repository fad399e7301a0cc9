"""A secret that is given as a flag works, and does not stay where `ps` can read it."""

import os

import psutil
import pytest
import redis

from gpulse.protocol.envelope import REPORT_QUEUE
from tests.agent.stub_server import TOKEN, StubServer
from tests.support.nvml import FakeNvml
from tests.support.scripted_server import HANG, ScriptedServer
from tests.support.services import RedisServer, wait_for


def process_list(process):
    root = psutil.Process(process.pid)
    return "\n".join(" ".join(member.cmdline()) for member in [root, *root.children(recursive=True)])


@pytest.mark.parametrize("token_flag", [["--token", TOKEN], [f"--token={TOKEN}"]])
def test_an_agent_uses_its_token_and_broker_password_and_shows_neither(gpulse, cleanup, tmp_path, token_flag):
    server = cleanup(StubServer())
    broker = cleanup(RedisServer("--requirepass", "hunter2")).url.replace("//", "//:hunter2@")
    flags = ["--server", server.url, *token_flag, "--broker", broker, "--name", "gpu-1"]
    agent = gpulse.start("agent", *flags, env=FakeNvml(tmp_path / "nvml").env)
    queue = cleanup(redis.Redis.from_url(broker))
    wait_for(lambda: queue.llen(REPORT_QUEUE), "a report")
    shown = process_list(agent)
    assert TOKEN not in shown and "hunter2" not in shown
    assert f"gpulse agent --server {server.url} --token" in shown and "--name gpu-1" in shown


@pytest.mark.parametrize("flag", ["--header", "--head"])
def test_a_benchmark_sends_its_headers_and_shows_none_of_their_values(gpulse, cleanup, flag):
    server = cleanup(ScriptedServer({"/v1/models": HANG}))
    bench = gpulse.start("bench", flag, "Authorization=Bearer hunter2", "X-Team=hunter3", "--base-url", server.url)
    wait_for(lambda: server.requests, "a request")
    assert {"Bearer hunter2", "hunter3"} <= set(server.requests[0].headers.values())
    assert "hunter" not in process_list(bench) and server.url in process_list(bench)


def test_an_engines_keys_and_a_urls_query_are_not_shown_while_a_command_waits_for_its_input(gpulse, tmp_path):
    os.mkfifo(tmp_path / "log")
    engine_flags = ["--api-key", "hunter2", "hunter3", "--hf_token=hunter4", "--tokenizer", "org/tokenizer"]
    command = gpulse.start("memory", "log", "--", "https://models.test/m?sig=hunter5", *engine_flags)
    with (tmp_path / "log").open("w"):  # which returns once the command has opened its end
        shown = process_list(command)
    assert "hunter" not in shown and "--tokenizer org/tokenizer" in shown
