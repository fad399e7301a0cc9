import gzip
import itertools
import json
import random
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulse.diagnosis.logs import decoding, lines
from gpulse.diagnosis.logs.analysis import diagnose
from gpulse.diagnosis.logs.decoding import LogError
from tests.diagnosis.samples import FREE_MEMORY, SAMPLES, SERVING, START
from tests.support.shared import shared_files


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines()).encode()


def cut(line, width):
    return "\n".join(line[start : start + width] for start in range(0, len(line), width))


def as_docker_json(line):
    return json.dumps({"log": f"{line}\n", "stream": "stderr", "time": "2026-01-01T00:00:00.5Z"})


STACKED = "[pod/chat-7d9/main] 2026-01-01T00:00:00.123456789Z chat-1  | \x1b[36m(RayWorker pid=7, ip=192.0.2.1)\x1b[0m "
WAYS = {
    "colour": each_line(lambda line: "".join(f"\x1b[1;31m{word}\x1b[0m " for word in line.split(" "))),
    "progress bars": each_line(lambda line: f"\r 10%|#  | 1/9\r 20%|## | 2/9\r{line}"),
    "stacked prefixes": each_line(lambda line: STACKED + line),
    "journalctl": each_line(lambda line: f"Jan 01 00:00:00 gpu-1 vllm[311]: {line}"),
    "docker json": each_line(as_docker_json),
    "docker frames": lambda text: b"".join(
        b"\2\0\0\0" + len(x).to_bytes(4) + x for x in text.encode().splitlines(True)
    ),
    "cut at 80": each_line(lambda line: cut(line, 80)),
    "wrapped at words": each_line(lambda line: textwrap.fill(line, 60, subsequent_indent="  ")),
    "wrapped, then prefixed": lambda text: each_line(lambda x: STACKED + x)(
        "\n".join(cut(x, 72) for x in text.splitlines())
    ),
    "quoted in a mail": each_line(lambda line: f"> {line}"),
    "curly quotes": lambda text: text.replace("'", "\u2019").replace('"', "\u201d").replace(" ", "\u00a0").encode(),
    "windows text": lambda text: text.replace("'", "\u2019").replace("\n", "\r\n").encode("cp1252", "replace"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()),
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "truncated while open": lambda text: b"\0" * 9000 + text.encode(),
}


def answer(*pieces):
    return [(finding.cause, finding.figures) for finding in diagnose(pieces).findings]


@pytest.mark.parametrize("way", WAYS)
def test_a_log_gives_the_same_answer_however_it_was_saved(way):
    for log in [START, *itertools.chain(*SAMPLES.values())]:
        assert answer(WAYS[way](log)) == answer(log.encode()), log


@pytest.mark.parametrize("path", shared_files("incidents", "*.log"))
def test_so_does_a_public_log(path):
    expected = answer(path.read_bytes())
    assert [way for way, save in WAYS.items() if answer(save(path.read_text())) != expected] == []


@pytest.mark.parametrize("separator", ["\n", " "], ids=["lines", "one line"])
def test_a_message_is_found_once_wherever_a_block_ends(monkeypatch, separator):
    monkeypatch.setattr(lines, "BLOCK_CHARACTERS", 20_000)
    expected, filler = answer(SAMPLES["oom-warmup"][0].encode()), SERVING.replace("\n", separator) * 200
    for offset in [*range(19_600, 20_050, 37), *range(10_000, 45_000, 1777)]:
        log = filler[:offset] + separator + SAMPLES["oom-warmup"][0].replace("\n", separator) + separator + filler
        assert answer(log.encode()) == expected, offset


def test_a_number_goes_on_across_a_cut_but_not_into_the_next_line():
    log = SAMPLES["kv-cache-too-small"][0].removesuffix(".")
    for text in (f"{log}\n50% done", cut(log.rjust(242), 80)):
        assert answer(text.encode())[0][1]["estimated_max_len"] == 37680


def test_it_does_not_matter_how_the_bytes_arrive():
    data = gzip.compress(f"é {FREE_MEMORY}".encode("utf-16"))
    assert answer(*(data[n : n + 1] for n in range(len(data)))) == answer(FREE_MEMORY.encode())


def test_a_gzip_file_that_is_cut_short_gives_what_it_has():
    data = gzip.compress(f"{FREE_MEMORY}\n{random.Random(1).randbytes(9999).hex()}".encode())
    assert answer(data[:-2000]) == answer(FREE_MEMORY.encode())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b" \r\n\n", "empty"),
        (random.Random(1).randbytes(9999), "binary data"),
        (gzip.compress(random.Random(1).randbytes(9999)), "binary data"),
        (b"\x89PNG\r\n", "a picture"),
        (b"PK\3\4", "zip archive; unpack"),
        (b"\x1f\x8bnonsense at length", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_log_is_refused_with_the_reason(data, cause):
    with pytest.raises(LogError, match=cause):
        diagnose([data])


def test_endless_input_and_a_gzip_bomb_are_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_LOG_BYTES", 2**20)
    for pieces in (itertools.repeat(b"a line\n" * 999), [gzip.compress(b"a line\n" * 2**20)]):
        with pytest.raises(LogError, match="over 1 MiB"):
            diagnose(pieces)


@pytest.mark.parametrize("way", ["colour", "docker json", "cut at 80", "wrapped at words"])
def test_secrets_and_escape_codes_are_in_nothing_that_is_shown(way):
    token = "hf_" + "hunter2" * 5
    log = f"{'x' * 50} api_key='hunter2hunter2' {'y ' * 400}GatedRepoError for {token}"
    log += " at https://me:hunter2@example.org \a"
    shown = diagnose([WAYS[way](log)]).model_dump_json()
    assert "model-access-denied" in shown
    assert not any(text in shown for text in ("hunter", "\\u001b", "\\u0007"))


PIECES = [
    *itertools.chain(*SAMPLES.values()),
    *START.splitlines(),
    '{"log": "\\ud800"}',
    "\r",
    "0",
    "-1",
    "9" * 40,
    "(",
]


@given(st.lists(st.tuples(st.sampled_from(PIECES), st.integers(0, 200), st.sampled_from(["\n", "", "0"])), max_size=8))
def test_any_mixture_of_fragments_gets_an_answer(parts):
    log = "." + "".join(text[:length] + joint for text, length, joint in parts)
    diagnosis = diagnose([log.encode()])
    assert json.loads(diagnosis.model_dump_json())["findings"] == diagnosis.model_dump(mode="json")["findings"]
    assert len({finding.cause for finding in diagnosis.findings}) == len(diagnosis.findings)


@pytest.mark.parametrize("zeros", [1, 4, 5000])
def test_zeros_at_the_start_of_a_truncated_log_are_not_taken_for_utf_16(zeros):
    assert "".join(decoding.decode([b"\0" * zeros + b"INFO starting\n"])) == "INFO starting\n"
