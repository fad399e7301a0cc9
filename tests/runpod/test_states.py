from datetime import timedelta

import pytest

from endpoints.history import history_of
from endpoints.models import Change, Endpoint
from gpulse.simulator.runpod import EXITED, MODEL, OLD_PYTORCH, OLD_VLLM, STARTED, TOKENIZER_ERROR, downloading
from tests.support.runpod import HEALTH, SETTINGS

TIMING = {"interval": "30s", "stuck_after": "60s", "start_timeout": "3m"}


@pytest.fixture(autouse=True)
def watched(rig, runpod):
    runpod.watch(rig, TIMING)


def run(rig, seconds):
    rig.run(seconds, step=30)


def only(rig, rule, cause):
    assert rig.ever() == [(rule, cause)]
    (incident,) = rig.open()
    return incident, " ".join(incident.evidence)


def test_no_job_and_no_warm_worker_is_scaled_to_zero(rig):
    run(rig, 30)
    assert (rig.state(), rig.ever()) == ("scaled-to-zero", [])


def test_a_cold_start_is_starting_until_start_timeout_and_then_names_the_download(rig, runpod):
    runpod.show(waiting=1, initializing=1)
    run(rig, 60)
    runpod.show(waiting=1, log=downloading(31), running=1)
    run(rig, 120)
    assert (rig.state(), rig.ever()) == ("starting", [])
    run(rig, 30)
    incident, evidence = only(rig, "stuck-queue", "slow-start")
    assert "its worker is still downloading its weights, at 31%" in incident.summary
    assert "no network volume" in evidence
    assert "45 s of initializing is not counted" in evidence
    assert incident.snippet.startswith("HF_HOME=/runpod-volume")
    assert incident.figures["cost_so_far"] == pytest.approx(0.135)


def test_a_worker_that_was_seen_to_wake_has_its_start_timeout_with_no_log(rig, runpod):
    runpod.refuse_management()
    run(rig, 30)
    runpod.show(waiting=1, running=1, idle=1)
    run(rig, 150)
    assert (rig.state(), rig.ever()) == ("starting", [])


def test_an_error_in_the_log_is_the_cause_and_gets_no_start_timeout(rig, runpod):
    runpod.show(waiting=1, log=OLD_PYTORCH, system=[STARTED, EXITED], initializing=1)
    run(rig, 90)
    incident, _ = only(rig, "stuck-queue", "gpu-arch-unsupported")
    assert "CUDA 12.8 or later. The driver is fine" in incident.fix
    assert incident.log_lines == OLD_PYTORCH


def test_ready_workers_that_take_nothing_are_stuck_at_no_cost_until_a_job_completes(rig, runpod):
    runpod.show(waiting=2, idle=2)
    run(rig, 30)
    since = f"{rig.now:%H:%M:%S}"
    run(rig, 60)
    incident, evidence = only(rig, "stuck-queue", "engine-hang")
    assert (rig.state(), incident.figures["cost_so_far"]) == ("stuck", 0)
    assert since in evidence
    assert "queueing itself is not" in evidence
    runpod.finish(completed=1)
    runpod.show(taken=1, running=1)
    run(rig, 30)
    assert (rig.state(), rig.open()) == ("serving", [])


def test_with_no_price_the_cost_is_unknown_and_not_zero(rig, runpod):
    runpod.watch(rig, TIMING, price_per_hour=None)
    runpod.show(waiting=1, running=1)
    run(rig, 90)
    incident, evidence = only(rig, "stuck-queue", "engine-hang")
    assert incident.figures["cost_so_far"] is None
    assert "set price_per_hour" in evidence


def test_throttled_workers_are_no_capacity(rig, runpod):
    runpod.show(waiting=1, throttled=3)
    run(rig, 90)
    incident, evidence = only(rig, "stuck-queue", "no-capacity")
    assert "throttled" in incident.summary
    assert "H100 80GB HBM3 in EU-RO-1" in evidence


@pytest.mark.parametrize(("waiting", "rule"), [(1, "stuck-queue"), (0, "endpoint-down")])
def test_max_workers_at_zero_is_explained_and_clears_when_it_is_raised(rig, runpod, waiting, rule):
    runpod.endpoint.limits["max"] = 0
    runpod.show(waiting=waiting)
    run(rig, 90)
    incident, evidence = only(rig, rule, "no-capacity")
    assert "max workers is 0" in incident.summary
    assert "to 0 after 7" in evidence
    runpod.endpoint.limits["max"] = 2
    runpod.show(idle=1)
    run(rig, 30)
    assert rig.open() == []


@pytest.mark.parametrize(
    ("shown", "cause"),
    [
        ({"log": TOKENIZER_ERROR, "system": [STARTED, EXITED] * 3, "running": 1, "idle": 1}, "tokenizer-error"),
        ({"system": [STARTED] * 4, "running": 1}, "unknown"),
        ({"log": OLD_VLLM, "unhealthy": 1}, "model-arch-unsupported"),
    ],
)
def test_a_crash_loop_is_one_incident_with_its_cause_and_cost(rig, runpod, shown, cause):
    runpod.show(waiting=1, **shown)
    run(rig, 120)
    incident, evidence = only(rig, "crash-loop", cause)
    assert rig.state() == "crash-looping"
    assert incident.figures["cost_so_far"] == pytest.approx(0.09 * shown.get("running", 0))
    assert "none taken or finished since" in evidence
    runpod.finish(completed=1)
    runpod.show(idle=1)
    run(rig, 60)
    assert (rig.open(), len(rig.ever())) == ([], 1)


@pytest.mark.parametrize("taken", [0, 3])
def test_a_long_queue_that_moves_is_saturated_and_no_alert(rig, runpod, taken):
    runpod.show(waiting=40, taken=taken, running=3)
    for _ in range(4):
        runpod.finish(completed=1)
        run(rig, 30)
    assert (rig.state(), rig.ever()) == ("saturated", [])


def test_one_long_job_is_not_stuck_until_others_have_waited_beyond_the_execution_timeout(rig, runpod):
    runpod.watch(rig, TIMING | {"interval": "5m"})
    runpod.show(taken=1, running=1)
    rig.run(1200, step=300)
    assert rig.state() == "serving"
    runpod.show(waiting=2, taken=1, running=1)
    rig.run(900, step=300)
    assert (rig.state(), rig.ever()) == ("saturated", [])
    rig.run(300, step=300)
    only(rig, "stuck-queue", "engine-hang")


def test_a_night_asleep_is_one_gap_with_no_page_and_no_cost(rig, runpod):
    runpod.show(waiting=1, running=1)
    run(rig, 60)
    rig.now += timedelta(hours=8)
    run(rig, 30)
    assert rig.ever() == []
    run(rig, 30)
    incident, evidence = only(rig, "stuck-queue", "engine-hang")
    assert incident.figures["cost_so_far"] == pytest.approx(0.06)
    assert "did not see 8 h" in evidence
    assert rig.view().serverless.spent_today <= 0.06


def test_a_429_makes_it_unknown_is_obeyed_and_resolves_nothing(rig, runpod):
    runpod.show(waiting=1, running=1)
    run(rig, 90)
    runpod.routes[HEALTH] = (429, "", {"Retry-After": "100"})
    asked = runpod.paths.count(HEALTH)
    run(rig, 120)
    assert (rig.state(), runpod.paths.count(HEALTH) - asked, len(rig.open("stuck-queue"))) == ("unknown", 1, 1)
    runpod.routes.clear()
    run(rig, 30)
    assert rig.open("stuck-queue")[0].figures["cost_so_far"] == pytest.approx(0.06)


def test_a_changed_variable_is_a_change_of_the_endpoint(rig, runpod):
    run(rig, 30)
    assert (rig.view().engine, rig.view().models) == ("vllm", [MODEL])
    runpod.routes[SETTINGS] = runpod.endpoint.settings() | {"env": {"MODEL_NAME": MODEL, "MAX_MODEL_LEN": "8192"}}
    rig.run(300, step=300)
    assert "max-model-len from unset to 8192" in Change.objects.get().summary


def test_the_queue_is_charted(rig, runpod):
    runpod.show(waiting=4, taken=2, running=2)
    run(rig, 60)
    lines = history_of(Endpoint.objects.get(), rig.now - timedelta(hours=1), rig.now).lines
    assert {line.metric: line.values for line in lines} == {
        "waiting": [4, 4],
        "running": [2, 2],
        "billed_workers": [2, 2],
    }
