"""Ollama's routes. It has no metrics, and any request for tokens loads a model or puts off its unloading."""

from gpulse.clients.engines.base import EngineAdapter, Health
from gpulse.clients.engines.fetcher import RouteFetcher
from gpulse.clients.http import Response

_VERSION_PATH, _LOADED_PATH = "/api/version", "/api/ps"


class Ollama(EngineAdapter):
    name = "ollama"
    self_hosted = False  # a token costs its owner the memory that an idle model would give back
    health_path = _VERSION_PATH

    async def detect(self, survey: RouteFetcher) -> bool:
        # Not by "Ollama is running", which SGLang can say too.
        return bool(await self.version(survey)) and "models" in await survey.fields(_LOADED_PATH)

    async def version(self, survey: RouteFetcher) -> str | None:
        return await survey.version(_VERSION_PATH)

    async def models(self, survey: RouteFetcher) -> list[object]:
        loaded = await survey.entries(_LOADED_PATH, "models") or []
        return [*(model.get("name") for model in loaded), *await super().models(survey)]

    async def loads_on_demand(self, survey: RouteFetcher) -> bool:
        return True

    async def explain(self, survey: RouteFetcher, answer: Response) -> tuple[Health, str] | None:
        if answer.ok and await survey.entries(_LOADED_PATH, "models") == []:
            return Health.OK, "no model is loaded, so the next request waits for one"
        return None
