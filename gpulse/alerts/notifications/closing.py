"""Ends the alerts that PagerDuty or Alertmanager would otherwise hold open for ever."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from gpulse.alerts.models import ClosedAs, Notification, Receiver


def enqueue_closing(
    receiver: Receiver,
    incident_id: int | None,
    payload: Mapping[str, Any],
    closed_as: ClosedAs,
    why: str,
    now: datetime,
) -> None:
    """Queue a resolution of the alert that `payload` describes.

    `payload` must be what the receiver was last sent, since Alertmanager identifies an alert by its labels.
    """
    closed = {"state": "resolved", "resolved_at": now.isoformat(), "closed_as": closed_as, "resolution": why}
    receiver.notifications.create(
        incident_id=incident_id,
        kind=Notification.Kind.RESOLVED,
        payload=payload if payload.get("resolved_at") else {**payload, **closed},
        created_at=now,
        due_at=now,
    )
