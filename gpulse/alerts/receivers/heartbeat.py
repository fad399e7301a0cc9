"""Pings a dead man's switch, such as Healthchecks.io, for as long as gpulse is able to alert."""

from collections.abc import Sequence
from datetime import timedelta

from pydantic import Field

from gpulse.alerts.receivers.base import Interval, Notice, ReceiverConfig, Url
from gpulse.alerts.receivers.transport import call


class HeartbeatReceiver(ReceiverConfig):
    kind = "heartbeat"
    title = "Heartbeat"

    url: Url = Field(
        "", repr=False, title="URL", description="Gets a GET while gpulse is able to alert, and no incidents."
    )
    interval: Interval = Field(timedelta(minutes=1), title="Ping every", description="1m unless you say otherwise.")

    async def send(self, notices: Sequence[Notice]) -> None:
        await call(self.url)
