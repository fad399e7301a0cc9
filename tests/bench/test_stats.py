import json
from itertools import accumulate, pairwise
from random import Random
from statistics import fmean, pstdev

import pytest

from gpulse.bench.arrivals import arrivals
from gpulse.bench.caveats import result_warnings
from gpulse.bench.cli.text import run_lines
from gpulse.bench.files import result_document
from gpulse.bench.plan import Objective, Plan, RampUp
from tests.bench.records import answered, batch_of, failed, result_of
from tests.support.shared import shared_files


@pytest.mark.parametrize("path", shared_files("captures/vllm", "bench-serve-result.json"))
def test_vllms_own_timings_give_its_figures_and_its_table(path):
    theirs = json.loads(path.read_text())
    start = min(theirs["start_times"])
    exchanges = [
        answered(at - start, *accumulate([at - start + ttft, *gaps]), tokens=16, prompt_tokens=62)
        for at, ttft, gaps in zip(theirs["start_times"], theirs["ttfts"], theirs["itls"], strict=True)
    ]
    batch = batch_of(exchanges)
    batch.seconds = theirs["duration"]
    result = result_of(batch).model_copy(update={"max_concurrency": 4})
    # That release ends a chat at its usage chunk, a moment after the last token.
    shared = {key: value for key, value in result_document(result).items() if isinstance(value, int | float)}
    del shared["partial"]
    assert shared == pytest.approx({key: theirs[key] for key in shared}, rel=1e-3)
    table = path.with_name("bench-serve-output.txt").read_text().splitlines()[-29:]
    ours = list(run_lines(result, ["ttft", "tpot", "itl", "e2el"], {}))[:29]
    assert ours[:16] == table[:16]
    assert [line[:41] for line in ours] == [line[:41] for line in table]


def test_only_successes_are_measured_and_limits_are_inclusive():
    exchanges = [answered(0, 0.5, 1, 1.5), answered(0, 1, 2, tokens=5), answered(1, 1.25), failed(1.5, "HTTP 500: no")]
    result = result_of(batch_of(exchanges), Plan(goodput=Objective(ttft_ms=500, tpot_ms=500)))
    assert (result.completed, result.failed, result.total_output_tokens, result.request_goodput) == (3, 1, 9, 1)
    medians = {metric: (spread.median_ms, spread.samples) for metric, spread in result.latencies.items()}
    assert medians == {"ttft": (500, 3), "tpot": (375, 2), "itl": (500, 3), "e2el": (1500, 3)}
    series = [(second.output_tokens, second.in_flight, second.ttft_ms, second.failed) for second in result.series]
    assert series == [(1, 2, 500, 0), (5.5, 3, 625, 1), (2.5, 1, None, 0)]


def test_errors_that_differ_in_a_number_are_one():
    errors = ["HTTP 429: wait", "HTTP 400: has 1030 tokens", "HTTP 400: has 1031 tokens", "HTTP 503: wait"]
    result = result_of(batch_of([failed(1, error) for error in errors]))
    assert [(error.message, error.count) for error in result.errors][:2] == [(errors[1], 2), (errors[0], 1)]
    assert result.latencies == {}


@pytest.mark.parametrize(
    ("request_fields", "batch_fields", "plan_fields", "warning"),
    [
        ({}, {}, {}, None),
        ({}, {}, {"percentiles": [99.9]}, "too small for P99.9: 100 requests, where it needs 1000"),
        ({}, {"cpu_seconds": 1.9}, {}, "it used 95% of its one core"),
        ({}, {"lags_seconds": [0.03]}, {}, "ran 30 ms late"),
        ({"completion_tokens": None}, {}, {}, "no usage for 100 of 100"),
        ({"completion_tokens": 1}, {}, {}, "may not honour ignore_eos"),
        ({"prompt_tokens": 1000, "cached_tokens": 900}, {}, {}, "90% of the prompt tokens from its prefix cache"),
        ({"prompt_tokens": 1000, "cached_tokens": 900}, {}, {"prefix_len": 900}, None),
        ({"due_at": 0}, {}, {"max_concurrency": 2, "request_rate": 5}, "waited 1000 ms"),
        ({"due_at": 0}, {}, {"max_concurrency": 2}, None),
    ],
)
def test_a_doubtful_result_says_why(request_fields, batch_fields, plan_fields, warning):
    batch, plan = batch_of([answered(1, 1.5, 2, **request_fields)] * 100, **batch_fields), Plan(**plan_fields)
    assert [warning in found for found in result_warnings(result_of(batch, plan), batch, plan)] == [True] * bool(
        warning
    )


@pytest.mark.parametrize(("burstiness", "variation"), [(0.25, 2), (1, 1), (None, 0)])
def test_arrivals_have_the_rate_and_burstiness_asked_for(burstiness, variation):
    moments = arrivals(Plan(num_prompts=2000, request_rate=50, burstiness=burstiness), Random(1))
    gaps = [later - earlier for earlier, later in pairwise(moments)]
    assert moments[-1] == pytest.approx(40)
    assert pstdev(gaps) / fmean(gaps) == pytest.approx(variation, abs=0.15)


@pytest.mark.parametrize(("strategy", "middle_rate"), [("linear", 2.5), ("exponential", 2)])
def test_a_ramp_shortens_the_gaps(strategy, middle_rate):
    plan = Plan(num_prompts=3, burstiness=None, ramp_up=RampUp(strategy=strategy, start_rps=1, end_rps=4))
    assert arrivals(plan, Random()) == pytest.approx(list(accumulate([1, 1 / middle_rate, 1 / 4])))
