"""Sends incidents to Prometheus Alertmanager as alerts, and resends them while they are open."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from urllib.parse import urlsplit

from django.utils import timezone
from pydantic import Field

from gpulse.alerts.receivers import message_text
from gpulse.alerts.receivers.base import TEST, IncidentPayload, Interval, Notice, ReceiverConfig, Url
from gpulse.alerts.receivers.transport import call, encode

_ROUTE = "/api/v2/alerts"
# Alertmanager resolves an alert that is not resent within this time. It is long, so that gpulse being down does not
# resolve it.
_LIFETIME = timedelta(hours=1)
_TEST_LIFETIME = timedelta(minutes=2)
_JUST_NOW = timedelta(seconds=1)


class Alertmanager(ReceiverConfig):
    kind = "alertmanager"
    title = "Alertmanager"
    is_stateful = True

    url: Url = Field("", repr=False, title="URL", description="Such as http://alertmanager:9093.")
    interval: Interval = Field(timedelta(minutes=1), title="Resend every", description="1m unless you say otherwise.")

    async def send(self, notices: Sequence[Notice]) -> None:
        now, alerts = timezone.now(), {}
        for notice in notices:
            lifetime = _TEST_LIFETIME if notice.kind == TEST else max(_LIFETIME, 4 * self.interval)
            incident = notice.incident
            ends_at = min(incident.resolved_at, now - _JUST_NOW) if incident.resolved_at else now + lifetime
            # Labels identify an alert, so a new severity makes a new alert, and the earlier alert must be ended.
            for version, end in (*((before, now - _JUST_NOW) for before in notice.earlier), (incident, ends_at)):
                alerts[frozenset(_labels(version).items())] = _alert(version, end)
        parts = urlsplit(self.url)
        url = parts._replace(path=parts.path.rstrip("/").removesuffix(_ROUTE) + _ROUTE).geturl()
        await call(url, encode(list(alerts.values())))


def _labels(incident: IncidentPayload) -> dict[str, str]:
    theirs = {re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII): value for name, value in incident.labels.items()}
    ours = {
        "alertname": incident.rule,
        "severity": incident.severity,
        "incident": str(incident.key),
        "endpoint": incident.endpoint,
        "node": incident.node,
        "gpu": incident.gpu,
    }
    return {name: value for name, value in (*theirs.items(), *ours.items()) if value}


def _alert(incident: IncidentPayload, ends_at: datetime) -> dict[str, object]:
    return {
        "labels": _labels(incident),
        "annotations": {
            "summary": message_text.truncate(incident.summary, 1024),
            **message_text.details(incident, 2000),
        },
        "startsAt": min(incident.opened_at, ends_at).isoformat(),
        "endsAt": ends_at.isoformat(),
        **({"generatorURL": incident.url} if incident.url else {}),
    }
