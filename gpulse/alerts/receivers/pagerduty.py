"""Triggers and resolves PagerDuty alerts through its Events API v2.

PagerDuty alerts nobody for a trigger whose `dedup_key` it holds open, so each escalation takes another key.
"""

from collections.abc import Mapping, Sequence

from pydantic import Field

from gpulse.alerts.receivers import message_text
from gpulse.alerts.receivers.base import TEST, IncidentPayload, Notice, ReceiverConfig, Url
from gpulse.alerts.receivers.transport import call, encode
from gpulse.common.names import TextLine

# An incident takes this many keys in turn, so that its resolution can close them all within one delivery's deadline.
_KEYS = 5
_RESOLVE = {"event_action": "resolve"}


class PagerDuty(ReceiverConfig):
    kind = "pagerduty"
    title = "PagerDuty"
    short_form = "routing_key"
    required = ("routing_key",)
    batch_size = 1  # the API takes one event a request, and each notice is recorded before the next is sent
    is_stateful = True

    routing_key: TextLine = Field("", repr=False, title="Routing key", description="Of an Events API v2 integration.")
    url: Url = Field(
        "https://events.pagerduty.com/v2/enqueue",
        repr=False,
        title="URL",
        description="Optional. For the EU region, or a service that speaks the same API.",
    )

    @property
    def destination(self) -> object:
        return self.url, self.routing_key

    async def send(self, notices: Sequence[Notice]) -> None:
        for notice in notices:
            incident = notice.incident
            count = incident.escalations
            if not incident.resolved_at:
                await self._enqueue(incident, count, _trigger(incident))
            if incident.resolved_at or notice.kind == TEST:
                for escalation in range(min(count + 1, _KEYS)):
                    await self._enqueue(incident, escalation, _RESOLVE)
            elif count + 1 >= _KEYS:  # free the oldest key for the next escalation
                await self._enqueue(incident, count + 1, _RESOLVE)

    async def _enqueue(self, incident: IncidentPayload, escalation: int, event: Mapping[str, object]) -> None:
        number = escalation % _KEYS
        dedup_key = f"{incident.key}-{number}" if number else str(incident.key)
        await call(self.url, encode({"routing_key": self.routing_key, "dedup_key": dedup_key, **event}))


def _trigger(incident: IncidentPayload) -> dict[str, object]:
    payload = {
        "summary": message_text.truncate(message_text.summary(incident), 1024),
        "source": message_text.truncate(incident.node or incident.endpoint or "gpulse", 255),
        "severity": incident.severity,
        "timestamp": incident.opened_at.isoformat(),
        "component": message_text.truncate(incident.endpoint or incident.gpu or "", 255),
        "group": incident.rule,
        "class": incident.cause,
        "custom_details": message_text.details(incident, 8000),
    }
    return {
        "event_action": "trigger",
        "payload": {name: value for name, value in payload.items() if value},
        "client": "gpulse",
        "links": [{"href": incident.url, "text": "Open in gpulse"}] if incident.url else [],
    }
