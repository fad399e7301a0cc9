import pytest

from gpulse.simulator import ray_responses as ray
from tests.support.ray_serve import ADDRESS, ENGINE, MODEL, PATH, RayDashboard
from tests.support.rig import gpu, process

GATED = "OSError: You are trying to access a gated repo."
UNHEALTHY = {"status": "UNHEALTHY", "status_trigger": "HEALTH_CHECK_FAILED"}
SLOW = "has 1 replicas that have taken more than 30s to initialize."
GATEWAY = "http://head:8000"


@pytest.fixture
def dashboard(rig, cleanup):
    dashboard = cleanup(RayDashboard(lambda: rig.now))
    dashboard.show(dashboard.replica("a"))
    return dashboard


@pytest.fixture
def watch(rig, dashboard):
    def watch(url=None, **settings):
        rig.endpoint(url=url, ray_serve={"dashboard_url": dashboard.url}, **settings)
        rig.run(10, 10)

    return watch


def test_a_healthy_router_does_not_hide_an_engine_that_cannot_start(rig, dashboard, watch):
    dashboard.show(status="DEPLOY_FAILED", message=ray.start_failure("a", GATED, 0))
    watch()

    assert rig.state() == "crash-looping"
    assert rig.ever() == [("crash-loop", "model-access-denied")]
    assert rig.open()[0].snippet == 'runtime_env: {env_vars: {"HF_TOKEN": "YOUR_TOKEN"}}'


def test_a_retried_constructor_stays_a_crash_loop_when_ray_overwrites_its_exception(rig, dashboard, watch):
    dashboard.show(dashboard.replica("b", "STARTING"), status="UPSCALING", message=ray.start_failure("a", GATED, 2))
    watch()
    dashboard.show(dashboard.replica("b", "STARTING"), status="UPSCALING", message=SLOW)
    rig.run(60, 30)
    assert rig.state() == "crash-looping" and "gated repo" in rig.view().row.state_reason

    dashboard.show(dashboard.replica("c", "STARTING", version="v2"), status="UPDATING", target_version="v2")
    rig.run(10, 10)
    assert rig.state() == "starting" and rig.open()

    dashboard.show(dashboard.replica("c", version="v2"), target_version="v2")
    rig.run(120, 30)
    assert (rig.state(), rig.open(), rig.ever()) == ("serving", [], [("crash-loop", "model-access-denied")])


@pytest.mark.parametrize(("left", "state"), [({"deployments": {}}, "crash-looping"), ({}, "degraded")])
def test_a_failed_build_is_diagnosed_whether_or_not_old_replicas_serve(rig, dashboard, watch, left, state):
    message = "Deploying app 'llm' failed with exception:\nOSError: [Errno 28] No space left on device"
    dashboard.show(dashboard.replica("a"), application={"status": "DEPLOY_FAILED", "message": message} | left)
    watch()

    assert (rig.state(), rig.ever()) == (state, [("crash-loop", "disk-full")])


def test_a_replica_with_no_gpu_is_stuck_and_no_stalled_rollout(rig, dashboard, watch):
    dashboard.show(dashboard.replica("a", "STARTING", None), status="UPDATING")
    watch()
    assert rig.state() == "starting"

    rig.run(120, 30)

    assert (rig.state(), rig.ever()) == ("stuck", [("stuck-queue", "no-capacity")])
    assert rig.open()[0].severity == "critical"


def test_a_slow_load_has_the_start_timeout_from_when_it_was_placed(rig, dashboard, watch):
    began = rig.now.timestamp()
    dashboard.show(dashboard.replica("a", "STARTING", None), status="UPDATING")
    watch(start_timeout="2m", stuck_after="5m")
    rig.run(90, 30)
    dashboard.show(dashboard.replica("a", "STARTING", at=began), status="UPDATING", message=SLOW)
    rig.run(90, 30)
    assert rig.state() == "starting"

    rig.run(60, 30)

    assert (rig.state(), rig.ever()) == ("stuck", [("stuck-queue", "slow-start")])


def test_min_ready_counts_engines_and_not_the_router(rig, dashboard, watch):
    dashboard.show(dashboard.replica("a"), dashboard.replica("b"), target_num_replicas=2)
    watch(min_ready=2)
    assert rig.state() == "serving"

    dashboard.show(dashboard.replica("a"), dashboard.replica("c", "STARTING"), target_num_replicas=2, status="UPDATING")
    rig.run(10, 10)
    assert rig.state() == "starting"


def test_a_failed_health_check_is_named_once(rig, dashboard, watch):
    watch()
    dashboard.show(dashboard.replica("a", "STOPPING"), dashboard.replica("b", "STARTING", None), **UNHEALTHY)
    rig.run(20, 10)
    dashboard.show(dashboard.replica("b"), recent_dead_replicas=[dashboard.replica("a", "STOPPED")])
    rig.run(20, 10)

    assert (rig.state(), rig.ever()) == ("serving", [("engine-restart", "health-check-failed")])
    assert rig.open()[0].figures["restarts"] == 1


def test_a_replica_replaced_between_two_readings_is_diagnosed_from_its_log(rig, dashboard, watch):
    watch()
    dashboard.keep_log("a", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.94 GiB.")
    dead = [dashboard.replica("a", "STOPPED")]
    dashboard.show(dashboard.replica("b"), status_trigger="UNSPECIFIED", recent_dead_replicas=dead)
    rig.run(20, 10)

    assert rig.ever() == [("oom-restart", "oom-runtime")]
    assert len(dashboard.paths) - dashboard.paths.count(PATH) == 2


def test_redeploying_and_scaling_down_to_zero_raise_nothing(rig, dashboard, watch):
    watch()
    old, new = dashboard.replica("a", "STOPPING"), dashboard.replica("b", version="v2")
    steps = [
        ("starting", [old], {"status": "UPDATING"}),
        ("starting", [old, dashboard.replica("b", "STARTING", None, version="v2")], {"status": "UPDATING"}),
        ("serving", [new], {"recent_dead_replicas": [old]}),
        ("scaled-to-zero", [new | {"state": "STOPPING"}], {"status": "DOWNSCALING", "target_num_replicas": 0}),
        ("scaled-to-zero", [], {"target_num_replicas": 0, "recent_dead_replicas": [old, new]}),
        ("starting", [new | {"state": "STARTING"}], {"status": "UPSCALING", "recent_dead_replicas": [old, new]}),
    ]
    for state, replicas, fields in steps:
        dashboard.show(*replicas, target_version="v2", **fields)
        rig.run(60, 30)
        assert rig.state() == state
    assert rig.ever() == []


def test_a_failing_new_version_beside_an_old_one_that_serves_is_a_stalled_rollout(rig, dashboard, watch):
    watch()
    message = ray.start_failure("b", GATED, 0)
    dashboard.show(dashboard.replica("a"), status="DEPLOY_FAILED", message=message, target_version="v2")
    rig.run(90, 30)

    assert rig.state() == "degraded"
    assert [rule for rule, _ in rig.ever()] == ["crash-loop", "rollout-stalled"]


def test_an_application_with_no_healthy_proxy_is_down(rig, dashboard, watch):
    dashboard.routes[PATH]["proxies"]["head"]["status"] = "UNHEALTHY"
    watch()
    rig.run(60, 30)

    assert rig.ever() == [("endpoint-down", "proxy-unhealthy")]


def test_probes_neither_wake_an_engine_nor_keep_it_from_scaling_to_zero(rig, dashboard, watch):
    scaling = {"deployment_config": {"autoscaling_config": {"min_replicas": 0}}}
    dashboard.show(dashboard.replica("a"), **scaling)
    watch(GATEWAY)
    rig.run(60, 30)
    assert rig.state() == "serving" and rig.servers[GATEWAY].tokens == 0

    dashboard.show(target_num_replicas=0, **scaling)
    rig.run(10, 10)
    assert rig.view().gateway.row.hold

    dashboard.show(dashboard.replica("b"))
    rig.run(90, 30)
    assert rig.servers[GATEWAY].tokens


@pytest.mark.parametrize("holder", ["the engine's child", "a Ray worker", "a worker of an engine that no agent sees"])
def test_twelve_percent_reserved_gives_078_as_engine_kwargs(rig, dashboard, watch, holder):
    node = rig.node(addresses=[ADDRESS])
    inside = {"pid": 4100, "routes": [], "listening": False, "model": None, "flags_complete": False}
    engine = None if "no agent" in holder else node.launch(**inside)
    held = process(19, engine) if "child" in holder else process(19, name="ray::RayWorkerWrapper")
    node.gpus = [gpu(processes=[held], total_mib=24576, reserved_mib=2949)]
    watch()
    rig.run(60, 10)

    [incident] = rig.open()
    assert (incident.cause, incident.snippet) == ("reserved-memory", "engine_kwargs: {gpu_memory_utilization: 0.78}")
    assert "--gpu-memory" not in incident.fix
    assert [replica.row.key for replica in rig.view().replicas if replica.gpus] == [f"{ENGINE}#a"]
    assert sum(len(replica.engines) for replica in rig.view().replicas) == bool(engine)


def test_bfloat16_in_engine_kwargs_is_incompatible_with_the_t4_that_it_is_placed_on(rig, dashboard, watch):
    rig.node(addresses=[ADDRESS]).gpus = [gpu(name="Tesla T4", compute_capability="7.5", total_mib=15360)]
    dashboard.config = ray.llm_config(MODEL, dtype="bfloat16")
    dashboard.show(dashboard.replica("a", "STARTING"), status="UPDATING")
    watch()

    [incident] = rig.open()
    assert (incident.rule, incident.snippet) == ("incompatible", 'engine_kwargs: {dtype: "float16"}')
