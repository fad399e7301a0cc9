from datetime import UTC, datetime
from typing import get_args

import pytest

from gpulse.protocol.explanation import CauseCode
from tools.perf.slowness.cases import load_traces
from tools.perf.slowness.injections import INJECTIONS, UNCHANGED, draw
from tools.perf.slowness.runs import Run, play
from tools.perf.slowness.scores import NO_CAUSE, Scores
from tools.perf.slowness.truth import ExactLatency


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return load_traces(tmp_path_factory.mktemp("no-traces"))


@pytest.mark.parametrize(("kind", "seed"), [("concurrency-limit", 2), ("gpu-throttled", 7), (UNCHANGED, 8)])
def test_a_replay_gets_the_cause_that_was_injected_and_percentiles_in_the_right_bucket(db, traces, kind, seed):
    run = play(*draw(kind, seed, traces), seed)
    causes = [cause.cause for cause in run.explain().causes]
    if kind == UNCHANGED:
        assert (run.is_slower, causes, run.incidents) == (False, [], [])
    else:
        assert (run.is_slowed_by_injection, causes[0]) == (True, kind)
    assert all(estimate.low <= exact <= estimate.high for _, exact, estimate in run.percentiles())


def test_every_cause_has_an_injection():
    assert set(INJECTIONS) == {*get_args(CauseCode), UNCHANGED}


def run_with(during, control=1, requests=100, incidents=()):
    def latency(seconds):
        return ExactLatency(requests, seconds, {"ttft": [0.1] * 3})

    now = datetime(2026, 1, 1, tzinfo=UTC)
    return Run("", "synthetic", now, now, latency(1), latency(during), latency(control), list(incidents))


@pytest.fixture
def scores(monkeypatch):
    monkeypatch.setattr(Run, "percentiles", lambda run: [])
    return Scores()


def test_a_run_counts_only_if_the_injection_slowed_enough_requests(scores):
    for run in (run_with(1.2), run_with(3, control=2.5), run_with(3, requests=5)):
        assert not scores.add("queueing", run, "unknown")
    assert not scores.add("queueing", run_with(3), "queueing")
    assert scores.is_met
    assert scores.add("queueing", run_with(3), NO_CAUSE)
    assert "| `queueing` | 2 | 1 (50%) | 1 no cause | 3 |" in scores.tables()
    assert not scores.is_met


def test_an_unchanged_replay_may_get_a_cause_only_if_it_was_slower_and_never_an_incident(scores):
    assert not scores.add(UNCHANGED, run_with(3), "queueing")
    assert scores.is_met
    assert scores.add(UNCHANGED, run_with(1.2), "queueing")
    assert scores.add(UNCHANGED, run_with(3, incidents=["slo-burn"]), NO_CAUSE)
    assert not scores.is_met
