"""The adapter for a LiteLLM gateway. It never calls `/health`, which sends a paid request to every model."""

from gpulse.clients.engines.base import EngineAdapter
from gpulse.clients.engines.fetcher import RouteFetcher


class LiteLlm(EngineAdapter):
    name = "litellm"
    self_hosted = False
    health_path = "/health/liveliness"

    async def detect(self, fetcher: RouteFetcher) -> bool:
        response = await fetcher.get_ok(self.health_path)
        return response is not None and "I'm alive" in response.text[:100]
