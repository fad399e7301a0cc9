"""Anything else that answers HTTP."""

from gpulse.clients.engines.base import EngineAdapter
from gpulse.clients.engines.fetcher import MODELS_PATH, RouteFetcher
from gpulse.clients.http import Response

_DENIED_STATUSES = (401, 403, 429)


class PlainHttp(EngineAdapter):
    name = "http"
    self_hosted = False
    health_path = ""  # the address as it was given

    async def detect(self, survey: RouteFetcher) -> bool:
        # A gateway that withholds its model list, or whose engine is gone, may still have a cheerful front page.
        answer = await survey.get(MODELS_PATH)
        return isinstance(answer, Response) and answer.status < 500 and answer.status not in _DENIED_STATUSES
