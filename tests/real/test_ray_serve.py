"""`./run test --real`: gpulse against a real Ray Serve that asks for a token. The tests share one cluster."""

import json
import sys

import pytest

from tests.real import ray_lab
from tests.support.installation import Installation
from tests.support.services import wait_for

pytestmark = [pytest.mark.real, pytest.mark.timeout(1800)]
PATIENCE = 300
FLEET = "defaults: {interval: 1s, stuck_after: 10s}\nalerts: {pending: 60s}"
SECRET = "not-shaped-like-one-4711"


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    ray_lab.install()
    with ray_lab.RealRay(tmp_path_factory.mktemp("ray")) as ray:
        ray.launch()
        yield ray


@pytest.fixture(scope="module")
def gpulse(ray, tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("gpulse"), [sys.executable, "-m", "gpulse"]) as gpulse:
        gpulse.serve("up", "--no-agent", fleet=FLEET)
        yield gpulse


@pytest.fixture
def watch(ray, gpulse):
    names = []

    def watch(name, **settings):
        ray_serve = {"dashboard_url": ray_lab.URL, "application": name, "token": ray.token} | settings
        gpulse.request("POST", "/api/v1/endpoints", json={"name": name, "ray_serve": ray_serve}).raise_for_status()
        names.append(name)

    yield watch
    print(json.dumps([gpulse.items("endpoints"), gpulse.items("incidents")], indent=1))
    for name in names:
        gpulse.request("DELETE", f"/api/v1/endpoints/{name}")


def says(gpulse, name, state, words=""):
    def find():
        listed = (
            endpoint for endpoint in gpulse.items("endpoints") if (endpoint["name"], endpoint["state"]) == (name, state)
        )
        return next((endpoint for endpoint in listed if words in (endpoint["reason"] or "")), None)

    return wait_for(find, f"{name} to be {state}: {words}", PATIENCE)


def incident(gpulse, name, rule, cause, **fields):
    return gpulse.wait_for_item("incidents", PATIENCE, endpoint=name, rule=rule, cause=cause, **fields)


def history(gpulse, name):
    return [
        (incident["rule"], incident["cause"]) for incident in gpulse.items("incidents") if incident["endpoint"] == name
    ]


def test_a_missing_token_a_wrong_one_and_a_missing_application_are_told_apart(gpulse, watch):
    watch("none", token=None)
    watch("wrong", token="0" * 64)
    watch("absent")

    says(gpulse, "none", "unknown", "asks for a token")
    says(gpulse, "wrong", "unknown", "refuses the token")
    says(gpulse, "absent", "unknown", "deploy")


def test_a_frozen_replica_is_named_and_its_replacement_serves(ray, gpulse, watch):
    ray.deploy("healthy")
    watch("healthy")
    [first] = says(gpulse, "healthy", "serving")["replicas"]
    assert history(gpulse, "healthy") == []

    ray.process_of("healthy", "Echo").suspend()

    assert first["name"] in " ".join(incident(gpulse, "healthy", "engine-restart", "health-check-failed")["evidence"])
    assert first["name"] not in [replica["name"] for replica in says(gpulse, "healthy", "serving")["replicas"]]


def test_redeploying_and_scaling_down_to_zero_are_no_failures(ray, gpulse, watch):
    def replicas():
        return {
            replica["name"]
            for replica in says(gpulse, "scaled", "serving")["replicas"]
            if replica["state"] == "serving"
        }

    ray.deploy("scaled", "healthy")
    watch("scaled")
    old = replicas()
    changed = {"runtime_env": {"env_vars": {"RELEASE": "2"}}}
    ray.deploy("scaled", "healthy", **changed)
    wait_for(lambda: replicas() - old, "the new replica", PATIENCE)

    scaling = {"min_replicas": 0, "max_replicas": 1, "downscale_delay_s": 1, "downscale_to_zero_delay_s": 1}
    ray.deploy("scaled", "healthy", deployments=[{"name": "Echo", "autoscaling_config": scaling}], **changed)

    says(gpulse, "scaled", "scaled-to-zero")
    assert history(gpulse, "scaled") == []


def test_a_replica_that_gets_no_gpu_is_stuck_and_shows_its_engine_kwargs(ray, gpulse, watch):
    config = {"model_loading_config": {"model_id": "org/model"}, "engine_kwargs": {"tensor_parallel_size": 2}}
    ray.deploy("needs_gpus", args={"llm_configs": [config]})
    watch("needs_gpus")

    def evidence():
        return " ".join(incident(gpulse, "needs_gpus", "stuck-queue", "no-capacity")["evidence"])

    wait_for(lambda: "to be scheduled" in evidence(), "Ray's own message", PATIENCE)
    replicas = says(gpulse, "needs_gpus", "stuck", "2 GPU")["replicas"]
    assert {replica["launch"] for replica in replicas} == {None, "vllm serve org/model --tensor-parallel-size 2"}


def test_an_agent_reports_an_engine_inside_a_replica_under_the_pid_that_ray_lists(ray, gpulse, watch):
    ray.deploy("hosts_a_core")
    watch("hosts_a_core")
    says(gpulse, "hosts_a_core", "serving")

    engines = json.loads(gpulse.call("agent", "--once").stdout)["engines"]

    assert ray.process_of("hosts_a_core", "HostsACore").pid in [engine["pid"] for engine in engines]


def test_a_constructor_that_raises_behind_a_healthy_router_is_a_crash_loop_and_leaks_no_secret(ray, gpulse, watch):
    ray.deploy("gated", runtime_env={"env_vars": {"HF_TOKEN": SECRET}})
    watch("gated")

    found = incident(gpulse, "gated", "crash-loop", "model-access-denied")
    assert "runtime_env: {env_vars:" in found["fix"]
    says(gpulse, "gated", "crash-looping", "given up")
    assert history(gpulse, "gated") == [("crash-loop", "model-access-denied")]
    assert SECRET in ray.application("gated")["deployments"]["Gated"]["message"]
    stored = b"".join(path.read_bytes() for path in gpulse.folder.rglob("*") if path.is_file())
    assert SECRET.encode() not in stored and ray.token.encode() not in stored


def test_a_cause_that_only_a_child_process_printed_is_read_from_the_replicas_log(ray, gpulse, watch):
    ray.deploy("fails_in_its_child")
    watch("fails_in_its_child")

    assert "engine_kwargs" in incident(gpulse, "fails_in_its_child", "crash-loop", "oom-loading-weights")["fix"]


def test_an_application_that_cannot_be_built_is_diagnosed(ray, gpulse, watch):
    ray.deploy("unbuildable")
    watch("unbuildable")

    incident(gpulse, "unbuildable", "crash-loop", "disk-full")
    says(gpulse, "unbuildable", "crash-looping", "could not build")
