"""Simulates a Ray Serve application that is redeployed repeatedly, and hits each common failure before it serves."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpulse.protocol import report as schema
from gpulse.simulator import ray_responses as ray
from gpulse.simulator.node import VGPU, SimulatedGpuModel, SimulatedNode
from gpulse.simulator.server import serve

NAME = "translate"
STAGE_SECONDS = 40
_ATTEMPT_SECONDS = 8
_ATTEMPTS = 3
_T4 = SimulatedGpuModel("Tesla T4", 15360, 447, "7.5", 70)
_MODEL = "simulated/assistant-8b"
_CORE_INIT_ERROR = "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
_CORE_LOG_PREFIX = "EngineCore failed to start.\nTraceback (most recent call last):\n"


@dataclass(frozen=True)
class _DeployFailure:
    engine_kwargs: Mapping[str, Any]
    error: str
    log: str = ""


_FAILURES = [
    _DeployFailure(
        {"dtype": "float16"},
        "OSError: You are trying to access a gated repo.\n"
        f"Access to model {_MODEL} is restricted. You must have access to it and be authenticated to access it.",
    ),
    _DeployFailure(
        {"dtype": "float16"}, "OSError: [Errno 28] No space left on device: '/home/ray/.cache/huggingface/hub'"
    ),
    _DeployFailure(
        {},
        _CORE_INIT_ERROR,
        log=f"{_CORE_LOG_PREFIX}ValueError: Bfloat16 is only supported on GPUs with compute capability of at least 8.0."
        " Your Tesla T4 GPU has compute capability 7.5.",
    ),
    _DeployFailure(
        {"dtype": "float16"},
        "ValueError: The quantization method mxfp4 is not supported for the current GPU. Minimum capability: 80."
        " Current capability: 75.",
    ),
    _DeployFailure(
        {"dtype": "float16", "gpu_memory_utilization": 0.9},
        _CORE_INIT_ERROR,
        log=f'{_CORE_LOG_PREFIX}  File "vllm/v1/worker/gpu_model_runner.py", line 3100, in profile_run\n'
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 896.00 MiB."
        " GPU 0 has a total capacity of 14.56 GiB of which 412.00 MiB is free.",
    ),
]


class RayServeScenario:
    """Simulates each failure in turn, a wait for a larger GPU, and then serving on a vGPU.

    The vGPU's driver reserves 12% of its memory.
    """

    def __init__(self) -> None:
        self._small = SimulatedNode("sim-ray-t4", _T4, 1, addresses=["192.0.2.41"])
        self._large = SimulatedNode("sim-ray-vgpu", VGPU, 1, addresses=["192.0.2.42"])
        self.nodes = [self._small, self._large]
        self._began = self._deployed_at = time.time()
        self._stage, self._deploys = -1, 0
        self._log = ""
        self.advance(0, self._began)
        settings = {"dashboard_url": serve(self._respond), "application": NAME}
        self.endpoints: list[dict[str, Any]] = [{"name": NAME, "ray_serve": settings}]

    def _respond(self, path: str, query: Mapping[str, str]) -> object:
        if path == "/api/v0/logs/file":
            return self._log if query.get("suffix") == "out" else ""
        return self._cluster if path == "/api/serve/applications/" else None

    def advance(self, second: int, now: float) -> None:
        stage = min(second // STAGE_SECONDS, len(_FAILURES) + 1)
        if stage != self._stage:
            self._stage, self._deploys, self._deployed_at = stage, self._deploys + 1, now
        kwargs: Mapping[str, Any] = {"gpu_memory_utilization": 0.9}
        if stage < len(_FAILURES):
            kwargs, self._log = _FAILURES[stage].engine_kwargs, _FAILURES[stage].log
            engine = self._failing(_FAILURES[stage], 1 + second % STAGE_SECONDS // _ATTEMPT_SECONDS)
        elif stage == len(_FAILURES):
            engine = self._engine([self._replica(0, "STARTING", None)], status="UPDATING")
        else:
            engine = self._engine([self._replica(0, "RUNNING", self._large)])
        held = round(0.9 * VGPU.usable_bytes)
        worker = schema.GpuProcess(pid=4177, name="ray::RayWorkerWrapper", user="ray", memory_used_bytes=held)
        self._large.others = {0: [worker]} if engine["status"] == "HEALTHY" else {}
        router = ray.replica("router", at=self._began, address=self._small.addresses[0], pid=3900)
        deployments = [ray.deployment(ray.ROUTER, [router]), engine]
        configs = [ray.llm_config(_MODEL, max_model_len=8192, **kwargs)]
        self._cluster = ray.cluster(ray.application(NAME, deployments, configs, at=self._deployed_at))

    def _failing(self, failure: _DeployFailure, attempts: int) -> ray.Json:
        dead = [self._replica(number, "STOPPED", self._small) for number in range(min(attempts, _ATTEMPTS))]
        left = _ATTEMPTS - len(dead)
        return self._engine(
            [self._replica(len(dead), "STARTING", self._small)] if left else [],
            status="UPDATING" if left else "DEPLOY_FAILED",
            status_trigger="CONFIG_UPDATE_STARTED" if left else "REPLICA_STARTUP_FAILED",
            message=ray.start_failure(dead[-1]["replica_id"], failure.error, left),
            recent_dead_replicas=dead,
        )

    def _engine(self, replicas: list[ray.Json], **fields: Any) -> ray.Json:
        return ray.engine_deployment(_MODEL, replicas, target_version=f"v{self._deploys}", **fields)

    def _replica(self, number: int, state: str, node: SimulatedNode | None) -> ray.Json:
        name, version = ray.actor_id(f"{self._deploys} {number}")[:8], f"v{self._deploys}"
        address = node.addresses[0] if node else None
        return ray.replica(name, state, at=self._deployed_at, address=address, pid=4100 + number, version=version)
