"""A LiteLLM gateway. Its `/health` sends a paid request to every model behind it, so it is never called."""

from gpulse.clients.engines.base import EngineAdapter
from gpulse.clients.engines.fetcher import RouteFetcher


class LiteLlm(EngineAdapter):
    name = "litellm"
    self_hosted = False
    health_path = "/health/liveliness"

    async def detect(self, survey: RouteFetcher) -> bool:
        answer = await survey.page(self.health_path)
        return answer is not None and "I'm alive" in answer.text[:100]
