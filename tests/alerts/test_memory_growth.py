import math
import random
from dataclasses import replace
from datetime import timedelta
from itertools import islice

import pytest

from gpulse.alerts.evaluation.evaluate import Evaluator
from gpulse.alerts.models import RuleState
from gpulse.alerts.rules.memory_growth.history_job import read_memory_history
from gpulse.alerts.rules.memory_growth.trend import MemoryTrend
from gpulse.common.sizes import GIB
from gpulse.protocol.report import EngineMemory
from tests.support.rig import gpu, process
from tools.perf.memory_growth import NOT_LEAKS, leak, warned_minutes

RULE = "memory-growth"
USABLE_GIB = (81559 - 479) / 1024


def warnings_of(gib_at, minutes, limit_gib=79):
    """Returns the minute and the minutes left of each new warning, for a reading every minute."""
    trend, found = MemoryTrend(), []
    for minute in range(minutes):
        held, was_climbing = round(gib_at(minute) * GIB), trend.climb
        trend.add(60 * minute, held)
        trend.judge(60 * minute, held, limit_gib * GIB - held, 72 * 3600)
        if trend.climb and not was_climbing:
            found.append((minute, trend.climb.seconds_left(limit_gib * GIB - held) / 60))
    return found


def noise(minute):
    return random.Random(minute).uniform(-1, 1)


@pytest.mark.parametrize(
    ("gib_at", "full_at", "latest"),
    [
        (lambda minute: 70 + 9 * minute / 15, 15, 7),
        (lambda minute: 70 + 9 * minute / 120 + noise(minute) / 10, 120, 45),
        (lambda minute: 70 + 9 * minute / 5760 + noise(minute) / 10, 5760, 2600),
        (lambda minute: 70 + 0.5 * (minute // 20), 360, 200),
        (lambda minute: 70 + 8 * minute / 600 + (minute % 10) / 10, 600, 400),
        (lambda minute: 78.9 if minute == 30 else 70 + max(0, minute - 60) / 4, 96, 75),
    ],
    ids=["15 minutes", "2 hours", "4 days", "staircase", "rising sawtooth", "after a spike"],
)
def test_a_climb_is_warned_of_once_and_early_with_the_time_left(gib_at, full_at, latest):
    [(minute, left)] = warnings_of(gib_at, full_at)
    assert minute <= latest and left == pytest.approx(full_at - minute, rel=0.35)


@pytest.mark.parametrize(
    "gib_at",
    [
        lambda minute: 70 + 8.5 * (minute > 30),
        lambda minute: 70 + 4 * (minute > 30) + 4 * (minute > 34),
        lambda minute: 78 - 8 * math.exp(-minute / 5),
        lambda minute: 75 - 5 * math.exp(-minute / 30),
        lambda minute: 70 + 4 * (minute % 5) / 5,
        lambda minute: 70 + 2 * (minute % 12) / 12,
        lambda minute: 77.5 + noise(minute),
        lambda minute: 20 + minute / 1000,
    ],
    ids=["step", "two steps", "warm-up", "slow warm-up", "sawtooth", "slow sawtooth", "noise", "weeks of room"],
)
def test_what_is_not_a_leak_is_not_warned_of(gib_at):
    assert warnings_of(gib_at, 600) == []


def test_only_the_first_tooth_of_a_sawtooth_that_nears_the_limit_is_taken_for_a_leak():
    assert [minute for minute, _ in warnings_of(lambda minute: 70 + 8 * (minute % 20) / 20, 600)] == [9]
    assert [minute for minute, _ in warnings_of(lambda minute: 70 + 8 * (minute % 5) / 5, 600)] == [3]


@pytest.mark.parametrize("period", range(60, 91, 6))
def test_the_second_tooth_of_a_slow_sawtooth_is_no_second_warning(period):
    assert len(warnings_of(lambda minute: 70 + 8 * (minute % period) / period, 3 * period)) == 1


def test_noise_near_the_limit_that_rises_by_chance_is_not_a_leak():
    assert warned_minutes(islice(NOT_LEAKS["Noise of ±1 GiB, 1.5 GiB free"](random.Random(2003)), 60))[0] == []


def test_three_rises_in_a_row_are_not_a_sudden_leak_where_the_reading_jitters():
    assert warnings_of(lambda minute: 76.5 + minute % 2 if minute < 60 else 76.5 + 0.6 * (minute - 60), 64) == []


def test_a_slow_leak_under_a_daily_swing_is_one_warning():
    assert len(warned_minutes(leak(random.Random(0), minutes=5760, swing_gib=1))[0]) == 1


@pytest.mark.parametrize("name", [name for name in NOT_LEAKS if "wander" in name or "swing" in name])
def test_a_wander_and_a_daily_swing_are_not_warned_of(name):
    assert [warned_minutes(islice(NOT_LEAKS[name](random.Random(seed)), 1800))[0] for seed in (1, 2)] == [[], []]


class Machine:
    """A node with one engine behind the endpoint chat, whose readings a test gives minute by minute."""

    def __init__(self, rig, **launch):
        self.rig, self.node = rig, rig.node(memory_total_bytes=128 * GIB)
        self.engine, self.memory, self.gpu_fields = self.node.launch(**launch), None, {}
        plain = self.node.report
        self.node.report = lambda: plain(engine_memory=self.memory)
        rig.endpoint(node="gpu-1")

    def minute(self, gpu_gib=60, neighbour_gib=0, available_gib=100, ram_gib=None, cgroup_gib=None, minutes=1):
        processes = [process(gpu_gib, self.engine), process(neighbour_gib, name="python train.py", pid=7)]
        self.node.gpus = [replace(gpu("GPU-0", processes), **self.gpu_fields)]
        self.node.host = self.node.host.model_copy(update={"memory_available_bytes": round(available_gib * GIB)})
        if ram_gib:
            held = round(ram_gib * GIB)
            cgroup = {"cgroup_limit_bytes": cgroup_gib * GIB, "cgroup_used_bytes": held + GIB} if cgroup_gib else {}
            self.memory = [EngineMemory(engine_id=self.engine.id, anonymous_bytes=held, **cgroup)]
        self.rig.run(60 * minutes, step=60 * minutes)
        return self.rig.open(RULE)


def test_ollama_loading_one_model_after_another_is_no_leak(rig):
    machine = Machine(rig, kind="ollama")
    assert not any(machine.minute(gpu_gib=64 + minute) for minute in range(9))


def test_a_gpu_leak_pages_once_through_restarts_of_gpulse_and_the_engines_restart_resolves_it(rig, pager):
    machine = Machine(rig)
    for minute in range(8):
        if minute == 4:
            rig.evaluator = Evaluator()
        found = machine.minute(gpu_gib=64 + minute)
    [incident] = found
    assert incident.summary == "The GPU memory of chat on gpu-1 GPU 0 is climbing steadily, and runs out in about 8 min"
    assert (incident.endpoint, incident.gpu, incident.severity) == ("chat", "GPU-0", "warning")
    assert incident.figures["time_left_minutes"] == pytest.approx(USABLE_GIB - 71, abs=0.1)
    assert (incident.opened_at - incident.began_at).total_seconds() == pytest.approx(420, abs=1)
    assert "60.0 GiB an hour" in incident.evidence[0] and "restart it now" in incident.fix

    rig.evaluator = Evaluator()
    assert machine.minute(gpu_gib=None) == machine.minute(gpu_gib=73) == machine.minute(gpu_gib=74) == [incident]
    assert rig.open(RULE)[0].figures["time_left_minutes"] < 6

    machine.node.engines.clear()
    machine.engine = machine.node.launch(age=0)
    assert machine.minute(gpu_gib=75) + machine.minute(gpu_gib=75) == []
    assert [state for rule, state in pager.heard() if rule == RULE] == ["open", "resolved"]
    assert not RuleState.objects.filter(rule=RULE).exists()


@pytest.mark.parametrize("restarts", [True, False])
def test_a_climb_that_ends_in_the_oom_is_not_called_cleared_and_the_crash_is_sent(rig, pager, restarts):
    machine = Machine(rig)
    [incident] = [machine.minute(gpu_gib=70 + 2 * minute) for minute in range(4)][-1]
    runs_out_at = rig.now + timedelta(minutes=incident.figures["time_left_minutes"])
    assert any(f"{runs_out_at + timedelta(seconds=off):%H:%M}:00 UTC" in incident.evidence[3] for off in (-5, 5))
    machine.node.end(machine.engine, log_lines=["torch.OutOfMemoryError: CUDA out of memory."], was_ready=True)
    machine.engine = machine.node.launch(age=0) if restarts else None
    assert machine.minute() + machine.minute() == []
    incident.refresh_from_db()
    assert "ended because the engine exited" in incident.resolution and ("oom-restart", "open") in pager.heard()


def test_a_leak_that_takes_days_is_found_across_restarts_of_gpulse(rig):
    machine = Machine(rig)
    for hour in range(0, 48, 3):
        if hour % 18 == 15:
            rig.evaluator = Evaluator()
        found = machine.minute(ram_gib=10 + hour / 4, cgroup_gib=37, minutes=180)
    assert found[0].figures["time_left_minutes"] == pytest.approx(59 * 60, rel=0.01)
    assert found[0].evidence[2] == "14.8 GiB is left of its cgroup's limit of 37.0 GiB."


@pytest.mark.parametrize(
    ("readings", "title", "limit"),
    [
        (lambda n: {"ram_gib": 9 + n, "available_gib": 17 - n, "cgroup_gib": 64}, "host memory of chat", "host"),
        (lambda n: {"available_gib": 17 - n}, "host memory in use on gpu-1", "host"),
        (lambda n: {"gpu_gib": 60 + n, "available_gib": 17 - n}, "unified memory of chat", "unified"),
        (lambda n: {"gpu_gib": 60 + n / 2, "ram_gib": 9 + n / 2, "available_gib": 17 - n}, "of chat", "unified"),
    ],
    ids=["host", "older agent", "unified with an older agent", "unified"],
)
def test_the_time_left_runs_to_the_nearest_limit(rig, readings, title, limit):
    machine = Machine(rig)
    if limit == "unified":
        machine.gpu_fields = {"name": "NVIDIA GB10", "memory_total_bytes": None, "memory_used_bytes": None}
    [incident] = [machine.minute(**readings(minute)) for minute in range(8)][-1]
    assert title in incident.summary
    assert (incident.figures["limit"], incident.figures["time_left_minutes"]) == (limit, 10)


@pytest.mark.parametrize(
    ("launch", "readings"),
    [
        ({}, lambda n: {"neighbour_gib": 2 * n, "ram_gib": 9, "available_gib": 100 - 8 * n}),
        ({"age": 0, "listening": False}, lambda n: {"gpu_gib": 9 * n, "ram_gib": 9 + n, "cgroup_gib": 20}),
        ({"age": 0}, lambda n: {"gpu_gib": 60 + n}),
    ],
    ids=["neighbour", "loading", "warm-up"],
)
def test_a_neighbour_loading_and_warm_up_are_not_the_engines_leak(rig, launch, readings):
    machine = Machine(rig, **launch)
    assert not any(machine.minute(**readings(minute)) for minute in range(9))


def test_gpu_memory_that_grows_in_steps_with_long_pauses_is_found(rig):
    machine = Machine(rig)
    found = [machine.minute(gpu_gib=70 + step // 4, minutes=5) for step in range(24)]
    assert not found[11] and found[-1][0].figures["time_left_minutes"] == pytest.approx(20 * (USABLE_GIB - 75), rel=0.3)


def old_agent(rig, interval, gib_at):
    """Returns a node that gives only its processes' GPU memory and the GPU's totals, and a maker of its reports."""
    node = rig.node()
    engine, node.is_reporting = node.launch(age=86_400), False
    rig.endpoint(node="gpu-1")

    def report(seconds, ago=0):
        node.gpus = [gpu("GPU-0", [process(gib_at(seconds), engine)])]
        return node.report(taken_at=rig.now.timestamp() - ago, interval_seconds=interval)

    return node, report


@pytest.mark.parametrize("interval", [2, 60])
def test_an_old_agents_leak_in_steps_that_ends_in_five_minutes_is_sent_before_the_oom(rig, pager, interval):
    node, report = old_agent(rig, interval, lambda seconds: 70 + 0.75 * (max(0, seconds - 70) // 25))
    began, step = rig.now, max(interval, 10)
    rig._report = lambda: node.send(report((rig.now - began).seconds))  # the last of those since the previous pass
    rig.run(360, step)
    [incident] = rig.open(RULE)
    assert incident.endpoint == "chat" and (RULE, "open") in pager.heard()


@pytest.mark.parametrize("arrival", ["in order", "newest first", "after an outage"])
def test_a_climb_in_a_backlog_of_reports_is_warned_of_at_once(rig, arrival):
    node, report = old_agent(rig, 60, lambda seconds: 70 + 0.25 * (seconds // 200))
    if arrival == "after an outage":
        node.send(report(0))
        rig.run(10, 10)
        rig.run(3600, 3600)
    *spool, newest = [report(seconds, ago=3600 - seconds) for seconds in range(60, 3601, 60)]
    minutes = range(1, 2 if arrival == "in order" else 5)
    if arrival != "in order":
        node.send(newest)
        rig.run(10, 10)
    for late in (*spool, newest):
        node.send(late)
    for minute in minutes:
        rig.run(60, 60)
        node.send(report(3600 + 60 * minute))
    assert not rig.open(RULE)  # the rule reads no history itself
    read_memory_history()
    rig.run(10, 10)
    read_memory_history()
    assert not RuleState.objects.filter(subject__startswith="history:").exists()
    [incident] = rig.open(RULE)
    assert incident.figures["time_left_minutes"] == pytest.approx(60, rel=0.2)


@pytest.mark.parametrize(
    ("name", "since_minute", "endpoints"),
    [("ray::RayWorkerWrapper", 0, ["chat"]), ("ray::RayWorkerWrapper", 1, []), ("ray::Trainer", 0, [])],
    ids=["its worker", "a later engine's worker", "another actor"],
)
def test_an_engines_worker_under_the_raylet_is_watched(rig, name, since_minute, endpoints):
    machine = Machine(rig)
    for minute in range(6):
        machine.node.gpus = [gpu("GPU-0", [process(68 + 2 * minute, name=name)] * (minute >= since_minute))]
        rig.run(60, 60)
    assert [incident.endpoint for incident in rig.open(RULE)] == endpoints


def test_a_climb_that_stops_resolves_and_a_level_engine_stores_nothing(rig):
    machine = Machine(rig)
    assert not any(machine.minute() for _ in range(2)) and not RuleState.objects.filter(rule=RULE).exists()
    assert [machine.minute(gpu_gib=64 + minute) for minute in range(8)][-1]
    assert [bool(machine.minute(gpu_gib=71, minutes=4)) for _ in range(4)] == [True, False, False, False]
