from tools.perf.routes.__main__ import misses
from tools.perf.routes.commands import ARGUMENTS, LONG_RUNNING, every_command
from tools.perf.routes.cost import Cost


def costs(small_seconds, large_seconds, is_bulk=False, failure=""):
    return {
        gpus: Cost("GET /", seconds, seconds, 0, 0, is_bulk, failure)
        for gpus, seconds in ((1000, small_seconds), (10_000, large_seconds))
    }


def test_a_page_misses_if_it_is_slow_or_grows_faster_than_the_fleet():
    assert misses(costs(0.05, 0.49)) == []
    assert misses(costs(0.06, 0.5)) == ["MISSED: under 0.5 s"]
    assert misses(costs(0.01, 0.3)) == ["MISSED: grows faster than the fleet"]


def test_an_export_may_be_slow_but_may_not_fail():
    assert misses(costs(0.2, 2, is_bulk=True)) == []
    assert misses(costs(0.01, 0.01, is_bulk=True, failure="status 500")) == ["FAILED: status 500"]


def test_the_commands_that_have_arguments_or_are_left_out_all_exist():
    assert {*ARGUMENTS, *LONG_RUNNING} < set(every_command())
