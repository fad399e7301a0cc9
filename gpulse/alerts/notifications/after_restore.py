"""Cleans up incidents and notifications after a restore, so that nothing from the backup's time is paged as new."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from cryptography.fernet import InvalidToken
from django.db import connection
from django.db.models import Q

from endpoints.models import Replica
from fleet.models import Engine, Node
from gpulse.alerts.models import ClosedAs, Incident, Notification, PendingAlert, Receiver
from gpulse.alerts.notifications.closing import enqueue_closing
from gpulse.alerts.receivers import KINDS
from gpulse.alerts.receivers.service import config_of
from gpulse.core.models import Heartbeat

# A backup up to this old is treated as a move to another database: its open incidents stay open, as after a restart.
FRESH_FOR = timedelta(minutes=30)
_RESTORED = "A backup of gpulse was restored, and no recovery was seen. If it is still so, a new incident opens."


@dataclass(frozen=True)
class HeldAlert:
    """An alert that PagerDuty or Alertmanager may hold open."""

    name: str
    kind: str
    encrypted_target: str
    payload: dict[str, Any]


def held_alerts() -> list[HeldAlert]:
    """Return every alert that PagerDuty or Alertmanager has not accepted a resolution for.

    It runs on the database before migration, so it reads only columns that every release has.
    """
    if Notification._meta.db_table not in connection.introspection.table_names():
        return []
    stateful = [name for name, kind in KINDS.items() if kind.is_stateful]
    owed = Notification.objects.filter(receiver__kind__in=stateful).exclude(receiver__encrypted_target="")
    rows = owed.order_by("pk").values_list(
        "receiver_id", "receiver__name", "receiver__kind", "receiver__encrypted_target", "payload", "sent_at"
    )
    held: dict[tuple[int, str], HeldAlert] = {}
    for receiver_id, name, kind, encrypted_target, payload, sent_at in rows.iterator():
        key = (receiver_id, payload["key"])
        if sent_at and payload["resolved_at"]:
            held.pop(key, None)
        elif sent_at or key not in held:
            held[key] = HeldAlert(name, kind, encrypted_target, payload)
    return list(held.values())


def settle_after_restore(taken_at: datetime, now: datetime, held: Sequence[HeldAlert] = ()) -> int:
    """Close the backup's open incidents unless the backup is recent, and return how many were closed.

    `held` are the open alerts of the database that the backup replaced. Each is resolved at its receiver, unless one of
    the backup's incidents continues it.
    """
    # Nothing was watched since the backup, so its heartbeats and pending alerts prove nothing.
    Heartbeat.objects.all().delete()
    PendingAlert.objects.all().delete()
    waiting = Notification.objects.filter(Notification.WAITING)
    if now - taken_at <= FRESH_FOR:
        # Of a resolved incident, send only the resolution, and only to receivers that got the first notification.
        is_over = Q(incident__resolved_at__isnull=False)
        for unheard in waiting.filter(is_over, kind=Notification.Kind.FIRING):
            waiting.filter(incident=unheard.incident_id, receiver=unheard.receiver_id).delete()
        waiting.filter(is_over).exclude(kind=Notification.Kind.RESOLVED).delete()
        still_sent = {_identity(alert) for alert in held_alerts()}
        _close([alert for alert in held if _identity(alert) not in still_sent], now)
        _keep_escalations(held)
        return 0
    held = [*held_alerts(), *held]
    waiting.delete()
    _forget_what_was_running(taken_at)
    incidents = list(Incident.objects.filter(resolved_at=None).only("pk"))
    for incident in incidents:
        incident.record("resolved", _RESTORED, now)
    closed = {"resolved_at": taken_at, "closed_as": ClosedAs.RESTORED, "resolution": _RESTORED}
    Incident.objects.filter(resolved_at=None).update(**closed)
    _close(held, now)
    return len(incidents)


def _identity(alert: HeldAlert) -> tuple[object, str] | None:
    """Return the alert's destination and key, or None if the secret key cannot decrypt its receiver."""
    try:
        target = config_of(Receiver(kind=alert.kind, encrypted_target=alert.encrypted_target))
    except InvalidToken:
        return None
    return (alert.kind, target.destination), alert.payload["key"]


def _keep_escalations(held: Sequence[HeldAlert]) -> None:
    """Count the escalations since the backup too, so that each incident's resolution closes the alerts they opened."""
    for alert in held:
        if count := alert.payload.get("escalations", 0):
            Incident.objects.filter(key=alert.payload["key"], escalations__lt=count).update(escalations=count)


def _close(alerts: Sequence[HeldAlert], now: datetime) -> None:
    """Queue a resolution for each alert.

    Each goes through a retired receiver row that is created here, since the backup may not have the alert's receiver.
    """
    receivers: dict[object, Receiver] = {}
    for identity, alert in {_identity(alert): alert for alert in alerts}.items():
        if identity is None:
            continue
        if identity[0] not in receivers:
            receivers[identity[0]] = Receiver.with_retired.create(
                name=alert.name,
                kind=alert.kind,
                encrypted_target=alert.encrypted_target,
                retired_at=now,
                next_attempt_at=now,
            )
        enqueue_closing(receivers[identity[0]], None, alert.payload, ClosedAs.RESTORED, _RESTORED, now)


def _forget_what_was_running(taken_at: datetime) -> None:
    """Mark the backup's engines as ended, so that those replaced since do not show up as new exits."""
    Engine.objects.filter(ended_at=None).update(ended_at=taken_at)
    Node.objects.update(inventory_digest="")  # so that the next report restores the engines that still run
    Replica.objects.update(observation_json="{}")
