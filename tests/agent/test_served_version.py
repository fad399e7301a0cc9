"""An engine whose version is neither on disk nor in a log is asked for it."""

import time
from http.client import HTTPConnection

import pytest

from gpulse.agent.engines import served_version
from tests.support.nvml import card
from tests.support.services import wait_for

pytestmark = pytest.mark.usefixtures("only_our_processes")

# It answers with the bytes of the file `answer`. Without that file it never answers.
ENGINE = """
import pathlib, socket
listener, unanswered = socket.create_server((HOST, PORT)), []
ready()
while True:
    connection = listener.accept()[0]
    try:
        connection.recv(65536)
        connection.sendall(pathlib.Path("answer").read_bytes())
        connection.close()
    except OSError:
        unanswered.append(connection)
"""


@pytest.fixture
def answer(tmp_path):
    def answer(body, status=200):
        (tmp_path / "draft").write_text(f"HTTP/1.0 {status} Status\r\n\r\n{body}")
        (tmp_path / "draft").replace(tmp_path / "answer")

    return answer


@pytest.fixture
def asked(monkeypatch):
    """The paths that this process has requested. The engine cannot count them, since other tests' agents ask it too."""
    paths, putrequest = [], HTTPConnection.putrequest

    def noting(connection, method, path, **options):
        paths.append(path)
        putrequest(connection, method, path, **options)

    monkeypatch.setattr(HTTPConnection, "putrequest", noting)
    return paths.copy


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(served_version, "FIRST_RETRY_SECONDS", 0.01)


def version_in(agent):
    [engine] = agent.collect().engines
    return engine.version


def test_will_not_restart_pages_when_only_the_engine_knows_its_version(rig, pager, nvml, vllm, collector, answer):
    answer('{"version": "0.32.0"}')
    engine = vllm("--gpu-memory-utilization", "0.9", version=None, code=ENGINE)
    nvml.set_gpus([card(processes=[(engine.core_pid, 66 * 1024), (1, 12 * 1024)])])
    agent, node = collector(), rig.node()
    wait_for(lambda: version_in(agent), "the version", 10)
    report = agent.collect()
    node.gpus, node.engines = report.gpus, report.engines
    rig.run(120)
    assert (pager.heard(), pager.last["cause"]) == ([("memory-mismatch", "open")], "will-not-restart")


def test_an_engine_that_is_loading_delays_no_report_and_is_asked_until_it_answers(
    nvml, vllm, collector, answer, asked, quick_retries, monkeypatch
):
    monkeypatch.setattr(served_version, "DEADLINE_SECONDS", 0.5)
    vllm(version=None, code=ENGINE)
    agent = collector()
    wait_for(lambda: version_in(agent) is None and len(asked()) >= 2, "an unanswered request to be repeated")
    answer("loading", 503)
    wait_for(lambda: version_in(agent) is None and len(asked()) >= 4, "a refused request to be repeated")
    answer('{"version": "0.11.1rc2.dev5+g1234abc"}')
    assert wait_for(lambda: version_in(agent), "the version") == "0.11.1rc2.dev5+g1234abc"
    count = len(asked())
    assert version_in(agent) and asked() == ["/version"] * count


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("{}", 404),
        ("{}", 401),
        ("<html>", 200),
        ("[" * 100_000, 200),
        ('{"version": 7}', 200),
        ('{"version": "the key is hunter2"}', 200),
        ('{"version": "0.32.0", "padding": "' + "x" * 2**20 + '"}', 200),
    ],
    ids=["no route", "needs a key", "not JSON", "deep", "a number", "free text", "too large"],
)
def test_an_answer_that_is_no_version_is_not_reported_or_asked_for_again(
    nvml, vllm, collector, answer, asked, quick_retries, body, status
):
    answer(body, status)
    vllm(version=None, code=ENGINE)
    agent = collector()
    wait_for(lambda: version_in(agent) is None and asked(), "a request")
    for _ in range(3):
        time.sleep(0.05)
        assert version_in(agent) is None
    assert asked() == ["/version"]


def test_an_engine_whose_version_is_on_disk_is_not_asked(nvml, vllm, collector, asked):
    vllm(code=ENGINE)
    agent = collector()
    assert [version_in(agent) for _ in range(3)] == ["0.32.0"] * 3 and not asked()


@pytest.mark.parametrize(
    ("launcher", "path"),
    [(["sglang", "serve"], "/server_info"), (["text-generation-launcher"], "/info")],
)
def test_other_engines_are_asked_at_their_own_route(nvml, vllm, collector, answer, asked, tmp_path, launcher, path):
    answer('{"version": "3.3.4", "api_key": "hunter2"}')
    (tmp_path / launcher[0]).write_text("import my_app")
    vllm(version=None, code=ENGINE, launcher=launcher, title="worker")
    agent = collector()
    assert wait_for(lambda: version_in(agent), "the version") == "3.3.4"
    assert asked() == [path] and "hunter2" not in agent.collect().model_dump_json()
