"""Simulates RunPod's API, and a scenario in which jobs queue while the workers look healthy."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpulse.simulator.node import SimulatedNode
from gpulse.simulator.server import serve

MODEL = "google/gemma-3-27b-it"
_LAUNCH = [
    "engine.py :27 Engine args: AsyncEngineArgs(model='google/gemma-3-27b-it', gpu_memory_utilization=0.95)",
    "INFO [core.py] Initializing a V1 LLM engine (v0.8.4) with config: model='google/gemma-3-27b-it'",
]
_TRACEBACK = ["Traceback (most recent call last):", '  File "/src/handler.py", line 6, in <module>']
TOKENIZER_ERROR = [
    _LAUNCH[0],
    *_TRACEBACK,
    '  File "/src/tokenizer.py", line 11, in __init__',
    "OSError: Can't load tokenizer for 'google/gemma-3-27b-it'. Make sure that it is the correct path.",
]
OLD_VLLM = [
    "INFO [llm_engine.py] Initializing a V0 LLM engine (v0.7.3) with config: model='google/gemma-3-27b-it'",
    *_TRACEBACK,
    "ValueError: Model architectures ['Gemma3ForConditionalGeneration'] are not supported for now.",
]
OLD_PYTORCH = [
    "| NVIDIA-SMI 570.124.06    Driver Version: 570.124.06    CUDA Version: 12.8 |",
    "NVIDIA GeForce RTX 5090 with CUDA capability sm_120 is not compatible with the current PyTorch installation.",
    "The current PyTorch install supports CUDA capabilities sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90.",
    *_TRACEBACK,
    "RuntimeError: CUDA error: no kernel image is available for execution on the device",
]
STARTED = "start container for runpod/worker-v1-vllm: begin"
EXITED = "worker exited with exit code 1"


def downloading(percent: int) -> list[str]:
    return [
        *_LAUNCH,
        f"INFO [gpu_model_runner.py] Starting to load model {MODEL}...",
        f"model-00002-of-00012.safetensors: {percent}%|###       | {percent * 0.0495:.2f}G/4.95G [11.2MB/s]",
    ]


@dataclass
class SimulatedEndpoint:
    gpu: str = "NVIDIA H100 80GB HBM3"
    jobs: dict[str, int] = field(default_factory=lambda: {"completed": 0, "failed": 0, "inProgress": 0, "inQueue": 0})
    workers: dict[str, int] = field(default_factory=dict)
    limits: dict[str, int] = field(default_factory=lambda: {"min": 0, "max": 3, "idleTimeout": 5})
    volumes: list[str] = field(default_factory=list)
    logs: dict[str, Sequence[str]] = field(default_factory=dict)  # by source

    def show(
        self, waiting: int = 0, taken: int = 0, log: Sequence[str] = (), system: Sequence[str] = (), **workers: int
    ) -> None:
        """Set the job counts, worker counts and logs that the API returns."""
        self.jobs = self.jobs | {"inQueue": waiting, "inProgress": taken}
        self.workers, self.logs = workers, {"container": log, "system": system}

    def health(self) -> dict[str, Any]:
        counts = dict.fromkeys(("idle", "initializing", "running", "throttled", "unhealthy"), 0) | self.workers
        return {"jobs": self.jobs | {"retried": 0}, "workers": counts | {"ready": counts["idle"]}}

    def settings(self) -> dict[str, Any]:
        return {
            "image": "runpod/worker-v1-vllm:simulated",
            "env": {"MODEL_NAME": MODEL, "HF_TOKEN": "simulated-hub-token"},
            "workers": self.limits,
            "networkVolumes": self.volumes,
            "timeout": 600_000,
        }

    def listed_workers(self) -> dict[str, Any]:
        states = [state.upper() for state, number in self.workers.items() for _ in range(number)]
        gpu = {"gpuTypeId": self.gpu, "gpuCount": 1, "dataCenterId": "EU-RO-1", "isStale": False}
        return {"workers": [{"id": f"w{number}", "status": state, **gpu} for number, state in enumerate(states, 1)]}

    def events(self, source: str) -> str:
        return "".join(
            f"data: {json.dumps({'source': source, 'line': line})}\n\n" for line in self.logs.get(source, ())
        )


class SimulatedRunPod:
    def __init__(self, **endpoints: SimulatedEndpoint) -> None:
        self._endpoints = endpoints
        self.url = serve(self._respond)

    def settings_for(self, name: str, price: float) -> dict[str, Any]:
        urls = {"api_url": f"{self.url}/queue", "management_url": f"{self.url}/manage"}
        return {"endpoint_id": name, "api_key": "simulated-key", "price_per_hour": price, **urls}

    def _respond(self, path: str, query: Mapping[str, str]) -> object:
        match path.strip("/").split("/"):
            case ["queue", name, "health"] if name in self._endpoints:
                return self._endpoints[name].health()
            case ["manage", "serverless", name] if name in self._endpoints:
                return self._endpoints[name].settings()
            case ["manage", "serverless", name, "workers"] if name in self._endpoints:
                return self._endpoints[name].listed_workers()
            case ["manage", "serverless", name, "workers", worker, "logs"] if name in self._endpoints:
                return self._endpoints[name].events(query.get("source", "")) if worker == "w1" else ""
        return None


class RunPodScenario:
    """Simulates two RunPod endpoints with faults.

    One has a slow download, a tokenizer error and an old vLLM in turn. The other fails on an RTX 5090 because its
    PyTorch is too old.
    """

    def __init__(self) -> None:
        self._gemma, self._rtx = SimulatedEndpoint(), SimulatedEndpoint("NVIDIA GeForce RTX 5090")
        runpod = SimulatedRunPod(gemma=self._gemma, rtx=self._rtx)
        self.nodes: list[SimulatedNode] = []
        self.endpoints: list[dict[str, Any]] = [
            {"name": "burst", "runpod": runpod.settings_for("gemma", 4.18), "start_timeout": "20s"},
            {"name": "burst-5090", "runpod": runpod.settings_for("rtx", 1.58)},
        ]

    def advance(self, second: int, now: float) -> None:
        if 2 <= second < 300:
            log = downloading(second // 2) if second < 150 else TOKENIZER_ERROR if second < 225 else OLD_VLLM
            self._gemma.show(waiting=1 + second // 60, log=log, system=[STARTED], running=1, idle=2)
            self._rtx.show(waiting=2, log=OLD_PYTORCH, system=[STARTED, EXITED] * 3, running=1, idle=1)
            return
        for endpoint in (self._gemma, self._rtx):
            if 300 <= second < 380:
                endpoint.jobs["completed"] += 1
                endpoint.show(waiting=max(0, 330 - second) // 6, taken=1, running=1, idle=2)
            else:
                endpoint.show(idle=3)
