import pytest

from gpulse.diagnosis.logs.analysis import diagnose
from tests.diagnosis.samples import FREE_MEMORY, SAMPLES, START, WRAPPER
from tests.support.scripted_server import recorded


def timeline(log):
    return diagnose([log.encode()]).timeline


def test_each_phase_has_its_length_and_says_where_that_comes_from_also_across_midnight():
    found = timeline(START)
    assert [(phase.name, phase.seconds, phase.basis) for phase in found.phases] == [
        ("download", 98.5, "logged"),
        ("weights", 14.2, "logged"),
        ("compile", 33, "logged"),
        ("profile", 4, "timestamps"),
        ("graphs", 13, "logged"),
        ("ready", None, None),
    ]
    assert (found.now, found.total_seconds) == ("The engine finished starting.", 180)


def test_a_real_start_from_local_weights_has_no_download():
    found = timeline(recorded("startup.log"))
    assert [(phase.name, phase.status) for phase in found.phases] == [
        (n, "done") for n in ("weights", "profile", "ready")
    ]
    assert (found.phases[0].seconds, found.total_seconds) == (0.7, 29)


@pytest.mark.parametrize(
    ("lines", "ending", "now"),
    [
        (3, "", "The engine is still downloading its weights, or looking for them."),
        (6, "", "The engine is still loading its weights, at 25%."),
        (9, "", "The engine is still compiling."),
        (11, "", "The engine has finished profiling its memory, and is not ready yet."),
        (12, "", "The engine is still capturing CUDA graphs, at 40%."),
        (12, SAMPLES["oom-warmup"][1], "The engine failed while capturing CUDA graphs, at 40%."),
        (11, WRAPPER, "The engine failed after profiling its memory."),
    ],
)
def test_it_says_where_a_start_is_now(lines, ending, now):
    assert timeline("\n".join([*START.split("\n")[:lines], ending])).now == now


def test_of_several_launches_the_last_is_shown():
    failed = "\n".join([*START.split("\n")[:2], FREE_MEMORY, WRAPPER, ""])
    diagnosis = diagnose([(failed + START).encode()])
    assert diagnosis.timeline == timeline(START)
    assert diagnosis.findings[0].summary.endswith("A later start in this log succeeded.")
    assert diagnosis.notes == ["The log holds 2 launches. The timeline shows the last one."]


def test_each_load_of_ollamas_is_a_launch():
    load = 'msg="starting llama server"\nload_tensors: loading model tensors\n'
    good, bad = f"{load}llama runner started in 8.02 seconds\n", f"{load}cudaMalloc failed: out of memory\n"
    assert (timeline(bad + good).total_seconds, timeline(good + bad).now) == (
        8.02,
        "The engine failed while loading its weights.",
    )
