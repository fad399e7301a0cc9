"""A platform adapter with a fixed answer. The probe process imports this module, so it must not import Django."""

from gpulse.clients.platforms.base import PlatformSnapshot
from gpulse.diagnosis.changes import ConfigFormat


class StandIn:
    title, holds_requests = "The platform", True

    def __init__(self, answer):
        self.answer = answer

    async def read(self, reading):
        if isinstance(self.answer, Exception):
            raise self.answer
        return PlatformSnapshot(form=ConfigFormat.FLAGS, **self.answer)
