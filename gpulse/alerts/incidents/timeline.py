"""Builds an incident's timeline from its stored entries and its notifications, oldest first."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict

from gpulse.alerts.models import Incident, Notification

_MAX_NOTIFICATIONS = 200
_NOTIFICATION_TEXTS = {
    "firing": "that it opened",
    "changed": "that it changed",
    "repeat": "again",
    "resolved": "that it resolved",
}


class TimelineEntryOut(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    at: datetime
    kind: str
    text: str
    actor: str = ""  # the user or token that acted; empty for gpulse itself
    details: list[str] = []
    log_lines: list[str] = []  # the end of the log, in an entry for an engine's exit


def timeline_of(incident: Incident) -> list[TimelineEntryOut]:
    newest = incident.notifications.select_related("receiver").defer("payload").order_by("-pk")[:_MAX_NOTIFICATIONS]
    entries = [
        *map(TimelineEntryOut.model_validate, incident.timeline_entries.all()),
        *map(_notification_entry, reversed(list(newest))),
    ]
    return sorted(entries, key=lambda entry: entry.at)


def _notification_entry(notification: Notification) -> TimelineEntryOut:
    receiver, news = notification.receiver, _NOTIFICATION_TEXTS.get(notification.kind, notification.kind)
    if notification.sent_at:
        return TimelineEntryOut(at=notification.sent_at, kind="sent", text=f"Told {receiver.name} {news}.")
    if notification.refused_at:
        text = f"Gave up telling {receiver.name} {news}, since it refused the message."
        return TimelineEntryOut(at=notification.refused_at, kind="refused", text=text)
    if notification.dropped_at or (receiver.retired_at and not receiver.encrypted_target):
        at = notification.dropped_at or notification.created_at
        is_removed = receiver.retired_at is not None and receiver.retired_at <= at
        why = "that receiver had been removed" if is_removed else "it had resolved by then"
        return TimelineEntryOut(at=at, kind="dropped", text=f"Did not tell {receiver.name} {news}, since {why}.")
    why = f" The last attempt failed: {receiver.last_error}." if receiver.last_error else ""
    return TimelineEntryOut(
        at=notification.created_at, kind="unsent", text=f"Waiting to tell {receiver.name} {news}.{why}"
    )
