import itertools
import time

from gpulse.simulator.__main__ import ReportUploader
from gpulse.simulator.ray_serve import STAGE_SECONDS, RayServeScenario
from tests.support.services import wait_for

FLEET = "defaults: {interval: 1s, stuck_after: 1s}\nalerts: {pending: 0s}"
STORY = [
    ("crash-loop", "model-access-denied", 'runtime_env: {env_vars: {"HF_TOKEN"'),
    ("crash-loop", "disk-full", ""),
    ("crash-loop", "dtype-unsupported", 'engine_kwargs: {dtype: "float16"}'),
    ("crash-loop", "quantization-unsupported", "capability 8.0"),
    ("crash-loop", "oom-warmup", "max_model_len, enforce_eager, limit_mm_per_prompt, mm_processor_cache_gb"),
    ("stuck-queue", "no-capacity", "`ray status`"),
    ("memory-mismatch", "reserved-memory", "engine_kwargs: {gpu_memory_utilization: 0.78}"),
]


def test_each_reason_for_a_stuck_ray_serve_replica_is_named_with_its_fix_in_rays_form(gpulse):
    gpulse.serve("up", "--no-agent", fleet=FLEET)
    for act, (_, cause, _) in enumerate(STORY):
        scene = RayServeScenario()
        scene.advance(act * STAGE_SECONDS, time.time())
        gpulse.request("POST", "/api/v1/endpoints", json=scene.endpoints[0] | {"name": cause}).raise_for_status()
    node, sequence = scene.nodes[-1], itertools.count()
    uplink = ReportUploader(gpulse.url, gpulse.token("agent"), [node])

    def incidents():
        uplink.send(node, next(sequence), time.time())
        found = gpulse.items("incidents")
        return len(found) >= len(STORY) and found

    found = {incident["endpoint"]: incident for incident in wait_for(incidents, "an incident for each", 90)}

    for rule, cause, advice in STORY:
        assert (found[cause]["rule"], found[cause]["cause"]) == (rule, cause)
        assert advice in found[cause]["fix"] and " --" not in found[cause]["fix"]
    reserved = found["reserved-memory"]
    assert reserved["figures"]["safe_utilization"] == 0.78 < reserved["figures"]["max_utilization"]
    assert gpulse.wait_for_item("endpoints", state="serving")["gpus"] == [reserved["gpu"]]
