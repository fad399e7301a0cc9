"""A LiteLLM gateway. Its `/health` sends a paid request to every model behind it, so it is never called."""

from gpulse.clients.engines.base import Adapter
from gpulse.clients.engines.survey import Survey


class LiteLlm(Adapter):
    name = "litellm"
    self_hosted = False
    health_path = "/health/liveliness"

    async def recognises(self, survey: Survey) -> bool:
        answer = await survey.page(self.health_path)
        return answer is not None and "I'm alive" in answer.text[:100]
