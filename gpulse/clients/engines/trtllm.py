"""The adapter for TensorRT-LLM's `trtllm-serve`.

The adapter never calls `/metrics`, because reading that route clears the engine's statistics.
"""

from gpulse.clients.engines.base import EngineAdapter
from gpulse.clients.engines.fetcher import RouteFetcher
from gpulse.clients.engines.litellm import LiteLlm


class TrtllmServe(EngineAdapter):
    name = "trtllm-serve"
    self_hosted = True
    health_path = "/health"

    async def detect(self, fetcher: RouteFetcher) -> bool:
        # Rule out LiteLLM, which can pass `owned_by` through and whose `/health` costs money.
        if not await fetcher.is_owned_by("tensorrt_llm") or await LiteLlm().detect(fetcher):
            return False
        return bool(await self.version(fetcher)) or await fetcher.has_route(self.health_path)

    async def version(self, fetcher: RouteFetcher) -> str | None:
        return await fetcher.version("/version")
