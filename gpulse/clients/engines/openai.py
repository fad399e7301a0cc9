"""Any server with an OpenAI model list. It may be a paid service, so nothing is generated on it unasked."""

from gpulse.clients.engines.base import EngineAdapter
from gpulse.clients.engines.fetcher import MODELS_PATH, RouteFetcher


class OpenAiCompatible(EngineAdapter):
    name = "openai"
    self_hosted = False
    health_path = MODELS_PATH

    async def detect(self, survey: RouteFetcher) -> bool:
        return await survey.models() is not None
