"""TensorRT-LLM's `trtllm-serve`. Reading its `/metrics` removes the statistics from it, so that is never done."""

from gpulse.clients.engines.base import EngineAdapter
from gpulse.clients.engines.fetcher import RouteFetcher
from gpulse.clients.engines.litellm import LiteLlm


class TrtllmServe(EngineAdapter):
    name = "trtllm-serve"
    self_hosted = True
    health_path = "/health"

    async def detect(self, survey: RouteFetcher) -> bool:
        # LiteLLM can pass the owner through, and its `/health` costs money.
        if not await survey.is_owned_by("tensorrt_llm") or await LiteLlm().detect(survey):
            return False
        return bool(await self.version(survey)) or await survey.has_route(self.health_path)

    async def version(self, survey: RouteFetcher) -> str | None:
        return await survey.version("/version")
