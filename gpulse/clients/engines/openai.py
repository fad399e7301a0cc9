"""The adapter for any other server with an OpenAI model list. It may be a paid service, so probing is opt-in."""

from gpulse.clients.engines.base import EngineAdapter
from gpulse.clients.engines.fetcher import MODELS_PATH, RouteFetcher


class OpenAiCompatible(EngineAdapter):
    name = "openai"
    self_hosted = False
    health_path = MODELS_PATH

    async def detect(self, fetcher: RouteFetcher) -> bool:
        return await fetcher.models() is not None
