"""Posts incidents to a Slack channel through an incoming webhook."""

import html
from collections.abc import Sequence

from pydantic import Field

from gpulse.alerts.receivers import message_text
from gpulse.alerts.receivers.base import Notice, ReceiverConfig, Url
from gpulse.alerts.receivers.transport import call, encode

_MAX_BYTES = 4000


class Slack(ReceiverConfig):
    kind = "slack"
    title = "Slack"

    url: Url = Field("", repr=False, title="Incoming webhook", description="From your Slack app, for one channel.")

    async def send(self, notices: Sequence[Notice]) -> None:
        text = message_text.body(notices, _MAX_BYTES, escape=_escape)
        await call(self.url, encode({"text": text, "mrkdwn": False, "unfurl_links": False}))


def _escape(text: str) -> str:
    return html.escape(message_text.defuse(text), quote=False)
