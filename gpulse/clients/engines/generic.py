"""The fallback adapter for any other HTTP server."""

from gpulse.clients.engines.base import EngineAdapter
from gpulse.clients.engines.fetcher import MODELS_PATH, RouteFetcher
from gpulse.clients.http import Response

_DENIED_STATUSES = (401, 403, 429)


class PlainHttp(EngineAdapter):
    name = "http"
    self_hosted = False
    health_path = ""  # the URL exactly as the user gave it

    async def detect(self, fetcher: RouteFetcher) -> bool:
        # Do not match if the model list is denied or fails. The server may then be a gateway with a wrong key or a dead
        # engine, and its `/` could still return 200.
        response = await fetcher.get(MODELS_PATH)
        return isinstance(response, Response) and response.status < 500 and response.status not in _DENIED_STATUSES
