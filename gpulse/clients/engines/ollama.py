"""The adapter for Ollama. Ollama has no metrics, and any request for tokens loads a model or delays its unloading."""

from gpulse.clients.engines.base import EngineAdapter, Health
from gpulse.clients.engines.fetcher import RouteFetcher
from gpulse.clients.http import Response

_VERSION_PATH = "/api/version"
_LOADED_PATH = "/api/ps"


class Ollama(EngineAdapter):
    name = "ollama"
    self_hosted = False  # not free to probe: a probe would keep a model in memory that Ollama would otherwise unload
    health_path = _VERSION_PATH

    async def detect(self, fetcher: RouteFetcher) -> bool:
        # "Ollama is running" on the front page proves nothing, because SGLang can return it too.
        return bool(await self.version(fetcher)) and "models" in await fetcher.json_object(_LOADED_PATH)

    async def version(self, fetcher: RouteFetcher) -> str | None:
        return await fetcher.version(_VERSION_PATH)

    async def models(self, fetcher: RouteFetcher) -> list[object]:
        loaded = await fetcher.json_list(_LOADED_PATH, "models") or []
        return [*(model.get("name") for model in loaded), *await super().models(fetcher)]

    async def loads_on_demand(self, fetcher: RouteFetcher) -> bool:
        return True

    async def interpret_health(self, fetcher: RouteFetcher, response: Response) -> tuple[Health, str] | None:
        if response.ok and await fetcher.json_list(_LOADED_PATH, "models") == []:
            return Health.OK, "no model is loaded, so the next request waits for one"
        return None
