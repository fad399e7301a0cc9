"""Anything else that answers HTTP."""

from gpulse.clients.engines.base import Adapter
from gpulse.clients.engines.survey import MODELS_PATH, Survey
from gpulse.clients.http import Answer

_WITHHELD = (401, 403, 429)


class PlainHttp(Adapter):
    name = "http"
    self_hosted = False
    health_path = ""  # the address as it was given

    async def recognises(self, survey: Survey) -> bool:
        # A gateway that withholds its model list, or whose engine is gone, may still have a cheerful front page.
        answer = await survey.get(MODELS_PATH)
        return isinstance(answer, Answer) and answer.status < 500 and answer.status not in _WITHHELD
