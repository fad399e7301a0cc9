import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from gpulse.clients.platforms import PLATFORMS
from gpulse.clients.platforms.base import InstancePhase, PlatformError, PollContext
from gpulse.clients.platforms.settings import RayServeSettings
from gpulse.simulator import ray_responses as ray
from tests.support.ray_serve import ENGINE, MODEL, PATH, RayDashboard, recorded_ray

NOW = datetime(2027, 1, 1, tzinfo=UTC)
TOKEN = "the-dashboards-own"


@pytest.fixture
def dashboard(cleanup):
    return cleanup(RayDashboard(lambda: NOW))


def read(dashboard, application="llm", earlier=None):
    settings = RayServeSettings(dashboard_url=dashboard.url, application=application)
    return asyncio.run(PLATFORMS["ray_serve"].read(PollContext(settings, TOKEN, NOW, earlier)))


def engines(snapshot):
    return [instance for instance in snapshot.instances if instance.part == ENGINE]


def test_a_running_replica_carries_its_node_and_pid_and_one_get_with_the_token_reads_it(dashboard):
    dashboard.routes[PATH] = recorded_ray()

    [instance] = read(dashboard, "healthy").instances

    assert (instance.key, instance.phase) == ("Echo#fu7xn6no", InstancePhase.READY)
    assert [(member.node_address, member.pid) for member in instance.members] == [("127.0.0.1", 1257)]
    assert [(request.method, request.headers["Authorization"]) for request in dashboard.requests] == [
        ("GET", f"Bearer {TOKEN}")
    ]


@pytest.mark.parametrize("recording", ["deploying", "mixed"])
def test_a_missing_gpu_is_named_before_and_after_ray_says_so(dashboard, recording):
    dashboard.routes[PATH] = recorded_ray(recording)

    [instance] = read(dashboard, "needs_gpu").instances

    assert (instance.phase, instance.trouble.cause) == (InstancePhase.BLOCKED, "no-capacity")
    assert "cannot find 1 GPU for" in instance.trouble.summary


def test_a_replicas_age_is_taken_on_rays_own_clock(dashboard):
    dashboard.routes[PATH] = recorded_ray()

    assert round((NOW - read(dashboard, "needs_gpu").instances[0].since) / timedelta(seconds=1)) == 42


@pytest.mark.parametrize(
    ("asked", "free", "cause", "words"),
    [
        ('[{"CPU": 1, "GPU": 1, "accelerator_type:L4": 0.001}, {"GPU": 1}]', "{}", "no-capacity", "2 GPU of type L4"),
        ('{"CPU": 8, "GPU": 1}', '{"CPU": 2, "GPU": 4}', "no-capacity", "find 8 CPU for"),
        ('{"GPU": 2}', '{"GPU": 2}', "no-capacity", "find 2 GPU for"),
        ('{"CPU": 1}', '{"CPU": 6}', "slow-start", "lacks no resource"),
        ("UNKNOWN", "{}", "no-capacity", "find a GPU for"),
    ],
)
def test_only_what_an_unplaced_replica_lacks_is_named(dashboard, asked, free, cause, words):
    message = f"30s to be scheduled. Resources required for each replica: {asked}, total resources available: {free}."
    dashboard.show(dashboard.replica("a", "STARTING", None), status="UPDATING", message=message)

    [instance] = engines(read(dashboard))

    assert instance.trouble.cause == cause and words in instance.trouble.summary


def test_what_a_placement_group_lacks_is_remembered_when_rays_message_moves_on(dashboard):
    message = 'to be scheduled. Resources required for each replica: [{"GPU": 4}], total resources available: {}.'
    dashboard.show(dashboard.replica("a", "STARTING", None), status="UPDATING", message=message)
    earlier = read(dashboard)
    dashboard.show(dashboard.replica("a", "STARTING", None), status="UPDATING", message="more than 30s to initialize.")

    assert "4 GPU" in engines(read(dashboard, earlier=earlier))[0].trouble.summary


def test_a_failed_deployment_with_no_replica_left_keeps_its_exception_without_colours(dashboard):
    dashboard.routes[PATH] = recorded_ray()

    snapshot = read(dashboard, "broken")

    [instance], [termination] = snapshot.instances, snapshot.terminations
    assert (instance.phase, instance.restarts) == (InstancePhase.CRASH_LOOPING, 3)
    assert instance.reason.endswith("given up: RuntimeError: simulated failure while loading the model")
    assert termination.log_lines[-1] == "RuntimeError: simulated failure while loading the model"
    assert "\x1b" not in "".join(termination.log_lines)
    assert read(dashboard, "broken", snapshot).terminations == []


def test_a_frozen_replica_is_failed_and_not_draining(dashboard):
    dashboard.routes[PATH] = recorded_ray("replica-frozen")

    snapshot = read(dashboard, "healthy")

    assert [instance.phase for instance in snapshot.instances] == [InstancePhase.FAILED, InstancePhase.READY]
    assert [(termination.instance, termination.otherwise.cause) for termination in snapshot.terminations] == [
        ("Echo#fu7xn6no", "health-check-failed")
    ]


def test_attempts_that_failed_before_the_first_reading_are_not_a_start(dashboard):
    dead = [dashboard.replica("a", "STOPPED")]
    slow = "has 1 replicas that have taken more than 30s to initialize."
    dashboard.show(dashboard.replica("b", "STARTING"), status="UPDATING", message=slow, recent_dead_replicas=dead)

    assert [instance.phase for instance in engines(read(dashboard))] == [InstancePhase.CRASH_LOOPING]


def test_no_secret_of_the_config_or_the_dashboard_is_kept_wherever_it_is_quoted(dashboard):
    secrets = ["plain-looking-value", "kwarg-value-1", "hf_" + "a" * 30, TOKEN, "never-quoted-anywhere"]
    dashboard.config["runtime_env"] = {"env_vars": {"HF_TOKEN": secrets[0], "OTHER": secrets[4]}}
    dashboard.config["engine_kwargs"]["hf_token"] = secrets[1]
    quoted = " and ".join(secrets[:4]).replace("looking", "look\x1b[31ming")
    message = ray.start_failure("a", f"RuntimeError: {quoted}. See root cause above.", 0)
    dashboard.keep_log("a", f"failed with {quoted}")
    dashboard.show(status="DEPLOY_FAILED", message=message)

    kept = read(dashboard).model_dump_json()

    assert "failed with" in kept and not [secret for secret in secrets if secret in kept]


def test_a_log_that_cannot_be_had_is_noted_and_the_failure_still_counts(dashboard):
    dashboard.show(status="DEPLOY_FAILED", message=ray.start_failure("a", "RuntimeError: See root cause above.", 0))

    snapshot = read(dashboard)

    assert len(snapshot.terminations) == 1 and "would not give the log" in snapshot.notes[0]


def test_each_model_and_each_role_gets_its_own_engine_kwargs_and_the_router_none(dashboard):
    names = ["LLMServer:other", f"Prefill:{ENGINE.partition(':')[2]}", f"Decode:{ENGINE.partition(':')[2]}"]
    arguments = {
        "llm_configs": ["models/third.yaml", ray.llm_config("other", enforce_eager=True)],
        "prefill_config": ray.llm_config(MODEL, max_num_seqs=4),
        "decode_config": ray.llm_config(MODEL, max_num_seqs=64),
    }
    others = [ray.deployment(name, [dashboard.replica("a")]) for name in names]
    dashboard.show(dashboard.replica("a"), others=others, application={"deployed_app_config": {"args": arguments}})

    snapshot = read(dashboard)

    assert [instance.launch for instance in snapshot.instances] == [
        None,
        None,
        "vllm serve other --enforce-eager",
        f"vllm serve {MODEL} --max-num-seqs 4",
        f"vllm serve {MODEL} --max-num-seqs 64",
    ]
    [note] = snapshot.notes
    assert ENGINE in note and "`launch`" in note


def test_an_old_replica_keeps_the_settings_that_it_was_started_with(dashboard):
    dashboard.show(dashboard.replica("old"))
    earlier = read(dashboard)
    dashboard.config = ray.llm_config(MODEL, gpu_memory_utilization=0.7)
    new = dashboard.replica("new", "STARTING", version="v2")
    dashboard.show(dashboard.replica("old"), new, status="UPDATING", target_version="v2")

    assert [instance.launch.split()[-1] for instance in engines(read(dashboard, earlier=earlier))] == ["0.9", "0.7"]
    assert engines(read(dashboard))[0].launch is None


def test_the_only_application_need_not_be_named(dashboard):
    dashboard.show(dashboard.replica("a"))

    assert read(dashboard, None).desired == 1


@pytest.mark.parametrize(
    ("answer", "application", "words"),
    [
        ((401, "Unauthorized: Missing authentication token"), "llm", "asks for a token .* set `token`"),
        ((403, "Forbidden"), "llm", "refuses the token .* `ray get-auth-token`"),
        ((404, "404: Not Found"), "llm", "usually port 8265"),
        ((503, "Failed to get a response from the controller."), "llm", "controller does not respond .* `ray status`"),
        (recorded_ray("serve-not-started"), "llm", "Serve is not running .* `serve deploy`"),
        (ray.cluster(), None, "has no application: deploy it"),
        (recorded_ray(), "llm", "no application llm: .* broken, healthy, needs_gpu"),
        (recorded_ray(), None, "set `application` to one of broken, healthy, needs_gpu"),
        ("<html>", "llm", "does not look like one from Ray Serve"),
        ({"applications": []}, "llm", "does not look like one from Ray Serve"),
        (ray.cluster(ray.application("llm", [], [], at=1, status="NEW")), "llm", "`status` that gpulse does not know"),
    ],
)
def test_what_cannot_be_read_has_a_reason_that_says_what_to_do(dashboard, answer, application, words):
    dashboard.routes[PATH] = answer

    with pytest.raises(PlatformError, match=words):
        read(dashboard, application)
