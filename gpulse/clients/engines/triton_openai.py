"""The adapter for Triton's OpenAI-compatible front end, which has no `/v2` routes and serves `/metrics` itself."""

from gpulse.clients.engines.fetcher import RouteFetcher
from gpulse.clients.engines.triton import Triton

# A TensorRT-LLM repository lists every stage of its pipeline as a model. Only these take a prompt.
_ENTRY_POINTS = ("tensorrt_llm_bls", "ensemble")


class TritonOpenAi(Triton):
    name = "triton-openai"
    self_hosted = True
    health_path = "/health/ready"
    metrics_path = "/metrics"

    async def detect(self, fetcher: RouteFetcher) -> bool:
        return await fetcher.is_owned_by("Triton Inference Server") and await fetcher.has_route(self.health_path)

    async def version(self, fetcher: RouteFetcher) -> str | None:
        return None

    async def models(self, fetcher: RouteFetcher) -> list[object]:
        names = [model.get("id") for model in await fetcher.models() or []]
        return sorted(names, key=lambda name: name not in _ENTRY_POINTS)
