"""Fuzzes what reads a log: diagnosis, the memory breakdown and the agent's digest."""

import contextlib
import gzip
import json
import random
from functools import cache

from gpulse.diagnosis.changes import ConfigFormat
from gpulse.diagnosis.launch import LaunchError
from gpulse.diagnosis.logs.analysis import Diagnosis, diagnose
from gpulse.diagnosis.logs.decoding import LogError, decode
from gpulse.diagnosis.logs.digest import LogDigest
from gpulse.diagnosis.memory.breakdown import build_breakdown
from gpulse.diagnosis.memory.evidence import LaunchEvidence
from gpulse.diagnosis.memory.results import memory_out
from gpulse.diagnosis.memory.startup_log import read_log_file
from tests.diagnosis import samples
from tests.diagnosis.memory.models import FULL_LOG, PIPELINE_LOG
from tools.fuzz.mutations import chunks, mutate_text
from tools.fuzz.targets import FIXTURES


@cache
def seeds() -> list[bytes]:
    texts = [samples.START, samples.SERVING, FULL_LOG, PIPELINE_LOG, *map("\n".join, samples.SAMPLES.values())]
    crash = (samples.START + samples.FREE_MEMORY).encode()
    as_json = "\n".join(json.dumps({"log": line, "time": "2026-01-02T03:04:05Z"}) for line in FULL_LOG.splitlines())
    framed = b"".join(b"\2\0\0\0\0\0" + len(line).to_bytes(2) + line for line in crash.splitlines(keepends=True))
    saved = [
        (gzip.compress(crash, mtime=0) + b"\0\0") * 24,
        crash.decode().encode("utf-16"),
        as_json.encode(),
        framed * 8,
    ]
    return [*map(str.encode, texts), *saved, *(path.read_bytes() for path in sorted(FIXTURES.glob("*/*.log")))]


def mutate(data: bytes, choices: random.Random) -> bytes | None:
    return mutate_text(data, seeds(), choices)


def check(data: bytes) -> None:
    assert _text([data]) == _text(chunks(data)), "the text depends on how the log arrived"
    with contextlib.suppress(LogError):
        diagnosis = diagnose([data])
        assert Diagnosis.model_validate_json(diagnosis.model_dump_json()) == diagnosis
    _check_digest(data.decode(errors="replace"))
    _check_ledger(data)


def _text(pieces: list[bytes]) -> str | None:
    with contextlib.suppress(LogError):
        return "".join(decode(pieces))
    return None


def _check_digest(text: str) -> None:
    digest = LogDigest(20)
    for line in text.splitlines():
        digest.add(line)
    assert len(digest.lines(20, 2000)) <= 20


def _check_ledger(data: bytes) -> None:
    try:
        log = read_log_file([data])
    except LogError:
        return
    if log.has_figures:
        with contextlib.suppress(LaunchError):
            answer = memory_out(build_breakdown(LaunchEvidence(log=log)), ConfigFormat.FLAGS)
            json.dumps(answer.model_dump(), allow_nan=False)
