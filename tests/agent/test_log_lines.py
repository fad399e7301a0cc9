import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulse.agent.logs.lines import LineDecoder
from gpulse.agent.logs.matching import CandidateLog, EngineIdentifiers, LogHints, MatchStrength, match_by_content
from gpulse.diagnosis.logs.digest import LogDigest
from gpulse.protocol.report import Engine

OOM = "torch.OutOfMemoryError: CUDA out of memory."
SERVING = "Engine 000: Avg prompt throughput: 20.3 tokens/s, Avg generation throughput: 6.3 tokens/s, Running: 4 reqs"
TRACEBACKS = [f'(Worker_TP{rank} pid=9) File "worker.py", line {line}' for rank in range(8) for line in range(100)]


def last_lines(*lines, max_characters=48_000):
    digest = LogDigest(200)
    for line in lines:
        digest.add(line)
    return digest.lines(200, max_characters)


@pytest.mark.parametrize(
    "cause",
    [
        OOM,
        "ValueError: Free memory on device cuda:0 (20/79 GiB) on startup is less than desired GPU memory utilization",
        "ValueError: No available memory for the cache blocks.",
        "(16 GiB KV cache is needed, which is larger than the available KV cache memory (4 GiB)",
        "Failed to load model - not enough GPU memory.",
        "cudaMalloc failed: 2",
        "Task was killed due to the node running low on memory.",
        "MemoryError",
    ],
)
def test_the_cause_is_kept_when_tracebacks_push_it_out_of_the_tail(cause):
    lines = last_lines("If you are running out of memory, consider less", *["loading"] * 20, cause, *TRACEBACKS)
    assert lines[:2] == ["[...]", cause]
    assert lines[-1] == TRACEBACKS[-1]
    assert len(lines) <= 200


def test_long_lines_are_bounded_without_losing_the_cause():
    lines = last_lines(OOM, *["x" * 4000] * 150, max_characters=10_000)
    assert lines[0] == OOM
    assert sum(map(len, lines)) < 10_100


def test_an_oom_that_the_engine_survived_is_not_evidence():
    assert last_lines("start", OOM, *[SERVING] * 3, "Shutting down") == [*[SERVING] * 3, "Shutting down"]


def test_requests_logged_while_the_engine_dies_do_not_hide_its_oom():
    assert OOM in last_lines(OOM, "EngineDeadError", *['"POST /v1/completions HTTP/1.1" 200 OK'] * 500)


def test_a_prompt_about_memory_is_not_evidence():
    assert last_lines(f"details: prompt: '{OOM}'", *TRACEBACKS)[0] in TRACEBACKS[500:]


def test_container_wrapping_is_removed_and_split_lines_are_joined():
    records = [
        json.dumps({"log": "one ", "stream": "stdout"}),
        json.dumps({"log": "\x1b[31merror\x1b[0m\r\n", "stream": "stderr"}),
        json.dumps({"log": "line\n", "stream": "stdout"}),
        "2026-12-25T09:05:11.1Z stdout P two ",
        "2026-12-25T09:05:11.2Z stdout F parts",
        '{"log": 5}',
        f" 10%|#| [00:01]{OOM}\r 20%|#| [00:02]",
    ]
    lines = list(LineDecoder().feed("\n".join([*records, ""]).encode()))
    assert lines == ["error", "one line", "two parts", f" 10%|#| [00:01]{OOM}  20%|#| [00:02]"]


def test_reading_from_the_middle_never_gives_the_rest_of_a_line():
    cri = "2026-12-25T09:05:11Z stdout"
    content = f"prompt\n{cri} P more prompt\n{cri} F its end\n{cri} F whole\n"
    assert list(LineDecoder(mid_line=True).feed(content.encode())) == ["whole"]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.binary(max_size=20) | st.sampled_from([b"\n", b"\r", b"\x1b[", b'{"log":', b"\xe2\x96"])))
def test_lines_do_not_depend_on_how_the_bytes_arrive(chunks):
    piecewise, whole = LineDecoder(), LineDecoder()
    lines = [line for chunk in chunks for line in piecewise.feed(chunk)]
    assert [*lines, *piecewise.flush()] == [*whole.feed(b"".join(chunks)), *whole.flush()]


def test_containers_with_the_same_pids_and_port_are_told_apart_only_by_their_ids():
    def subject(letter):
        engine = Engine(id=letter, pid=1, started_at=0, port=8000, container_id=letter * 64)
        return EngineIdentifiers(engine, (1, 0), frozenset({900}), frozenset({1}))

    def candidate(path):
        return CandidateLog(path, (0, hash(path)), LogHints.in_text("(APIServer pid=1) 'port': 8000"), frozenset("ab"))

    own, other = (candidate(f"/containers/{letter * 64}/json.log") for letter in "ab")
    assert match_by_content(subject("a"), [subject("b")], [candidate("x.log"), candidate("y.log")], {}) is None
    assert match_by_content(subject("a"), [subject("b")], [other, own], {}) == (MatchStrength.NAMED, [own])
    assert match_by_content(subject("a"), [], [other], {}) is None
    assert match_by_content(subject("a"), [], [candidate("x.log")], {})[0] == MatchStrength.NAMED
