"""What leaves the node tells the server as much as the same lines unfiltered."""

import json
import re

import pytest

from gpulse.agent.logs.lines import LineDecoder
from gpulse.diagnosis.causes.base import LaunchStage
from gpulse.diagnosis.logs import digest, startup_lines
from gpulse.diagnosis.logs.allow_list import filter_log
from gpulse.diagnosis.logs.analysis import diagnose_launch
from gpulse.diagnosis.memory.startup_log import read_log
from tests.support.shared import shared_files

LOGS = [*shared_files("incidents", "*.log"), *shared_files("logs", "*.log")]


def lines_of(path):
    decoder = LineDecoder()
    return [*decoder.feed(path.read_bytes()), *decoder.flush()]


def verdict(lines):
    findings = diagnose_launch(lines, LaunchStage.UNKNOWN, {}).findings
    return [(finding.cause, finding.confidence, finding.figures, finding.fix) for finding in findings]


def memory_figures(lines):
    return read_log(filter(None, map(startup_lines.select_startup_line, lines)))


@pytest.mark.parametrize("path", LOGS)
def test_the_cause_its_figures_its_fix_and_the_memory_figures_are_the_same(path, monkeypatch):
    lines, tail = lines_of(path), digest.LogDigest(200)
    for line in lines:
        tail.add(line)
    sent, figures = tail.lines(200, digest.MAX_CHARACTERS), memory_figures(lines)
    monkeypatch.setattr(digest, "filter_log", lambda lines, max_lines: lines)
    monkeypatch.setattr(startup_lines, "filter_startup_line", lambda line: line)
    unfiltered = tail.lines(200, digest.MAX_CHARACTERS)

    stored = filter_log(sent, 200)  # the server filters them again
    assert verdict(sent) == verdict(stored) == verdict(unfiltered)
    assert sum(map(digest.shows_serving, stored)) == sum(map(digest.shows_serving, unfiltered))
    assert figures == memory_figures(lines)


@pytest.mark.parametrize("path", shared_files("launches", "launches.jsonl"))
def test_the_figures_of_recent_launches_leave_whole(path):
    """The file has figures and no lines, so they are put in vLLM's words."""
    wordings = {
        "weights_gib": "Model loading took {} GiB memory and 12.5 seconds",
        "kv_gib": "Available KV cache memory: {} GiB",
        "kv_tokens": "GPU KV cache size: {:,} tokens",
    }
    for launch in map(json.loads, path.read_text().splitlines()):
        lines = [wordings[name].format(value) for name, value in launch["logged"].items() if name in wordings]
        if re.match(r"\d+\.\d+", version := launch["engine_version"] or ""):
            lines.append(f"Initializing a V1 LLM engine (v{version}) with config: ")
        assert memory_figures(lines) == read_log(lines)
