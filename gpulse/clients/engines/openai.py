"""Any server with an OpenAI model list. It may be a paid service, so nothing is generated on it unasked."""

from gpulse.clients.engines.base import Adapter
from gpulse.clients.engines.survey import MODELS_PATH, Survey


class OpenAiCompatible(Adapter):
    name = "openai"
    self_hosted = False
    health_path = MODELS_PATH

    async def recognises(self, survey: Survey) -> bool:
        return await survey.models() is not None
