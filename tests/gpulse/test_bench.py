import json
import re
import signal
import subprocess
import sys

import pytest

from gpulse.bench.cli import command as bench
from gpulse.common.errors import InputError
from tests.support.scripted_server import ScriptedServer
from tests.support.services import running, wait_for
from tests.support.shared import shared_files
from tests.support.timed_server import TimedServer


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with TimedServer() as server:
        yield server


def command(server, flags):
    return bench.run(["serve", f"--base-url={server.url}", "--num-prompts=3", *flags.split()])


def test_a_vllm_command_line_is_honoured_and_its_secrets_stay_out_of_the_result(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", "secret-key")
    flags = """--backend openai-chat --endpoint /v1/chat/completions --model org/m --served_model_name=my_m
        --random_input_len 9 --output-len 5 --num-prompt 2 --request-rate 500 --max-concurrency 2 --temperature 0
        --top-k -1 --extra-body {"top_k":3,"user":"secret-user"} --header X-Team=secret-team --label nightly
        --metric-percentiles 50,99.9 --goodput e2el:60000 --save-result --result-dir out
        --metadata tp=2 completed=9 --tokenizer t"""
    assert command(server, flags) == 0
    request = server.measured[0]
    assert (request.headers["authorization"], request.headers["x-team"]) == ("Bearer secret-key", "secret-team")
    sent = {"model": "my_m", "max_completion_tokens": 5, "ignore_eos": True, "temperature": 0, "top_k": 3}
    assert sent.items() <= request.body.items()
    [path] = (tmp_path / "out").iterdir()
    assert re.fullmatch(r"nightly-500\.0qps-concurrency2-m-\d{8}-\d{6}\.json", path.name)
    saved, printed = json.loads(path.read_text()), capsys.readouterr()
    assert {"tp": "2", "total_input_tokens": 18, "total_output_tokens": 10}.items() <= saved.items()
    assert (saved["request_goodput"], "p99.9_itl_ms" in saved) == (saved["request_throughput"], True)
    assert "secret" not in path.read_text() + printed.out + printed.err
    assert "--tokenizer is ignored" in printed.err
    assert "--metadata completed is ignored" in printed.err
    assert "2/2" in printed.err


@pytest.mark.parametrize("path", shared_files("captures/vllm", "bench-serve-result.json"))
def test_the_file_has_every_key_of_vllms_and_compares_with_it(server, tmp_path, path, capsys):
    for _ in range(2):
        command(server, "--append-result --save-detailed --result-filename ours.json")
    _, second = (tmp_path / "ours.json").read_text().splitlines()
    assert set(json.loads(path.read_text())) <= set(json.loads(second))
    assert bench.run(["compare", str(path), str(path)]) == 0
    assert bench.run(["compare", "ours.json", str(path), "--threshold", "50"]) == 1
    assert "The model differs" in capsys.readouterr().out


def test_a_files_prompts_are_sent_as_they_are(server, tmp_path, capsys):
    (tmp_path / "p.jsonl").write_text('{"prompt": "one", "output_tokens": 2}\n{"prompt": "two", "output_tokens": 3}\n')
    flags = "--dataset-name custom --dataset-path p.jsonl --custom-output-len -1 --disable-shuffle --max-concurrency 1"
    assert command(server, flags) == command(server, f"{flags} --no-oversample") == 0
    sent = [(request.body["prompt"], request.body["max_tokens"]) for request in server.requests]
    assert sent == [("one", 2), ("two", 3), ("one", 2), ("one", 2), ("two", 3)]
    assert "ignore_eos" not in server.requests[0].body
    assert capsys.readouterr().out.count("sent more than once") == 1


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--use-beam-search", "--use-beam-search is not supported"),
        ("--random-batch-size 8", "--random-batch-size is not supported"),
        ("--dataset-name hf", "--dataset-name hf is not supported"),
        ("--backend vllm-rerank", "--backend vllm-rerank is not supported"),
        ("--api-token=secret", "does not know --api-token$"),
        ("--endpoint /v1/chat/completions", "needs --backend openai-chat"),
        ("--request-rate nan", "--request-rate must be a finite number"),
        ("--random-output-len 0", "--random-output-len must be greater"),
        ("--random-range-ratio 1", "--random-range-ratio must be less than 1"),
        ("--temperature inf", "a sampling flag must be a finite number"),
        ("--metric-percentiles 50,101", "--metric-percentiles must be less"),
        ("--goodput itl:5", "--goodput takes"),
        ("--ramp-up-strategy linear --ramp-up-start-rps 1", "--ramp-up-end-rps is required"),
        ("--sweep", "needs a latency SLO"),
        ("--header secret", "--header takes NAME=VALUE$"),
        ("--extra-body [1]", "must be a JSON object"),
        ("--dataset-name sharegpt --dataset-path gone.json", "cannot read gone.json"),
        ("--save-result --result-filename .", "cannot save"),
    ],
)
def test_what_cannot_be_honoured_is_named_before_any_request(server, flags, problem):
    with pytest.raises(InputError, match=problem):
        command(server, flags)
    assert server.requests == []


def test_every_request_failing_is_a_failure_with_its_cause(capsys):
    with ScriptedServer({"/v1/completions": (404, {"error": {"message": "no such model"}})}) as server:
        assert command(server, "--model m") == 1
    assert "Error, 3 x: HTTP 404: no such model" in capsys.readouterr().out


def test_ctrl_c_prints_and_saves_the_partial_result_with_nothing_heavy_loaded(server, tmp_path):
    server.ttft_seconds = 0.01
    script = "import sys; sys.modules.update(django=None, celery=None); from gpulse.cli.main import main; main()"
    flags = f"bench --port {server.port} --max-concurrency 1 --save-result --result-filename partial.json"
    with running([sys.executable, "-c", script, *flags.split()], stdout=subprocess.PIPE) as process:
        wait_for(lambda: len(server.measured) > 1, "an answered request")
        process.send_signal(signal.SIGINT)
        assert b"Partial: stopped after" in process.communicate()[0]
    saved = json.loads((tmp_path / "partial.json").read_text())
    assert (process.returncode, saved["partial"], saved["failed"]) == (130, True, 0)
    assert 0 < saved["completed"] < 1000
