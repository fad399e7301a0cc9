"""TensorRT-LLM's `trtllm-serve`. Reading its `/metrics` removes the statistics from it, so that is never done."""

from gpulse.clients.engines.base import Adapter
from gpulse.clients.engines.litellm import LiteLlm
from gpulse.clients.engines.survey import Survey


class TrtllmServe(Adapter):
    name = "trtllm-serve"
    self_hosted = True
    health_path = "/health"

    async def recognises(self, survey: Survey) -> bool:
        # LiteLLM can pass the owner through, and its `/health` costs money.
        if not await survey.is_owned_by("tensorrt_llm") or await LiteLlm().recognises(survey):
            return False
        return bool(await self.version(survey)) or await survey.has_route(self.health_path)

    async def version(self, survey: Survey) -> str | None:
        return await survey.version("/version")
