"""Ray's dashboard, answering with a recording or with what a test builds."""

import json

from gpulse.simulator import ray_responses as ray
from tests.support.scripted_server import FIXTURES, ScriptedServer

PATH = "/api/serve/applications/"
MODEL = "org/model-3.1"
ENGINE = "LLMServer:org--model-3_1"
ADDRESS = "192.0.2.7"


def recorded_ray(name="mixed"):
    return json.loads((FIXTURES / "ray-serve" / f"applications-{name}.json").read_text())


class RayDashboard(ScriptedServer):
    """Its application `llm` has a healthy router in front of the engine's deployment."""

    def __init__(self, clock):
        super().__init__()
        self.clock, self.deployed_at = clock, clock().timestamp()
        self.config = ray.llm_config(MODEL, gpu_memory_utilization=0.9)

    def replica(self, name, state="RUNNING", address=ADDRESS, **fields):
        return ray.replica(name, state, address=address, **{"at": self.clock().timestamp()} | fields)

    def show(self, *replicas, others=(), application=None, **fields):
        router = ray.deployment(ray.ROUTER, [self.replica("router", pid=3900, at=self.deployed_at - 60)])
        deployments = [router, ray.engine_deployment(MODEL, list(replicas), **fields), *others]
        whole = ray.application("llm", deployments, [self.config], at=self.deployed_at) | (application or {})
        self.routes[PATH] = ray.cluster(whole)

    def keep_log(self, replica_id, text):
        for stream in ("out", "err"):
            path = f"/api/v0/logs/file?actor_id={ray.actor_id(replica_id)}&suffix={stream}&lines=200"
            self.routes[path] = text * (stream == "out")
