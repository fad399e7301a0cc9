"""Picks each receiver's next batch of notifications, and leases the receiver so that one process sends at a time."""

import logging
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from cryptography.fernet import InvalidToken
from django.db import connection
from django.db.models import Exists, Max, OuterRef, Q, QuerySet

from gpulse.alerts.models import Notification, Receiver
from gpulse.alerts.notifications.liveness import why_not_alerting
from gpulse.alerts.receivers import KINDS
from gpulse.alerts.receivers.base import IncidentPayload, Notice, ReceiverConfig
from gpulse.alerts.receivers.service import config_of, erase_config

logger = logging.getLogger(__name__)

_LEASE_MARGIN = timedelta(seconds=5)
_RETIRED_FOR = timedelta(days=1)
_RESOLVED_RESENT_FOR = timedelta(minutes=5)
_MAX_EARLIER = 3
_PINGED_KINDS = [name for name, kind in KINDS.items() if "interval" in kind.model_fields]
# A cheap test that runs every second and nearly always finds nothing. Building the ORM queries costs ten times as much.
_MAY_HAVE_WORK = f"""
SELECT 1 FROM {Receiver._meta.db_table} AS receiver
WHERE encrypted_target <> '' AND (retired_at IS NOT NULL OR next_attempt_at <= %(now)s AND (
    kind IN ({", ".join(f"'{kind}'" for kind in _PINGED_KINDS)}) AND (next_ping_at IS NULL OR next_ping_at <= %(now)s)
    OR EXISTS (
        SELECT 1 FROM {Notification._meta.db_table}
        WHERE receiver_id = receiver.id AND sent_at IS NULL AND refused_at IS NULL AND dropped_at IS NULL
            AND due_at <= %(now)s
    )
)) LIMIT 1
"""


@dataclass(frozen=True)
class Delivery:
    receiver: Receiver
    target: ReceiverConfig = field(repr=False)
    notifications: list[Notification]  # empty for a heartbeat ping or a resend
    notices: list[Notice]
    leased_until: datetime


def claim_deliveries(now: datetime, only: Receiver | None = None) -> list[Delivery]:
    """Lease each receiver that has something due, and return its delivery.

    A batch is due once its oldest notification has waited `group_wait`. Later notifications go with it.
    """
    with connection.cursor() as cursor:
        if not cursor.execute(_MAY_HAVE_WORK, {"now": connection.ops.adapt_datetimefield_value(now)}).fetchone():
            return []
    leaving = _retired_with_work_left(now)
    is_owed = Exists(Notification.objects.filter(Notification.WAITING, receiver=OuterRef("pk"), due_at__lte=now))
    is_ping_due = Q(kind__in=_PINGED_KINDS, retired_at=None) & (Q(next_ping_at=None) | Q(next_ping_at__lte=now))
    due = (
        Receiver.with_retired.exclude(encrypted_target="")
        .annotate(is_owed=is_owed)
        .filter(Q(is_owed=True) | is_ping_due, next_attempt_at__lte=now)
    )
    deliveries = []
    for receiver in due.filter(pk=only.pk) if only else due:
        try:
            delivery = _claim(receiver, receiver.is_owed, leaving, now)
        except (ValueError, InvalidToken):
            problem = "its stored settings or its next message cannot be read; remove it and add it again"
            logger.warning("Nothing can be sent to %s: %s", receiver.name, problem)
            _row(receiver).update(last_error=problem, next_attempt_at=now + timedelta(minutes=5))
        else:
            deliveries += [delivery] if delivery else []
    return deliveries


def _row(receiver: Receiver) -> QuerySet[Receiver]:
    return Receiver.with_retired.filter(pk=receiver.pk)


def _retired_with_work_left(now: datetime) -> list[Receiver]:
    left = []
    for receiver in Receiver.with_retired.filter(retired_at__isnull=False).exclude(encrypted_target=""):
        is_recent = receiver.retired_at is not None and now - receiver.retired_at < _RETIRED_FOR
        if is_recent and receiver.notifications.filter(Notification.WAITING).exists():
            left.append(receiver)
        else:
            erase_config(receiver, now)
    return left


def _claim(receiver: Receiver, is_owed: bool, leaving: list[Receiver], now: datetime) -> Delivery | None:
    target = config_of(receiver)
    # After a receiver is renamed, wait for the old one's resolutions. Sent later, they would close the new one's
    # alerts.
    duplicates = (
        retired
        for retired in leaving
        if retired.kind == receiver.kind and not (retired.last_error or receiver.retired_at)
    )
    if any(config_of(duplicate).destination == target.destination for duplicate in duplicates):
        return None
    if not receiver.takes_incidents and why_not_alerting(now):
        return None
    leased_until = now + timedelta(seconds=target.deadline_seconds) + _LEASE_MARGIN
    if not _row(receiver).filter(next_attempt_at=receiver.next_attempt_at).update(next_attempt_at=leased_until):
        return None
    batch = _next_batch(receiver, target, now) if is_owed else []
    notices = (
        [_notice(notification, target) for notification in batch] if is_owed else _notices_to_resend(receiver, now)
    )
    if not notices and receiver.takes_incidents:
        _row(receiver).update(next_attempt_at=now, next_ping_at=now + (target.every or timedelta()))
        return None
    return Delivery(receiver, target, batch, notices, leased_until)


def _next_batch(receiver: Receiver, target: ReceiverConfig, now: datetime) -> list[Notification]:
    """Claim the oldest notifications. After a batch is refused, claim one at a time to find the one at fault."""
    waiting = receiver.notifications.filter(Notification.WAITING)
    if target.is_stateful:  # drop triggers for resolved incidents, which would wake someone for nothing
        is_over = Q(incident__resolved_at__isnull=False) & ~Q(kind=Notification.Kind.RESOLVED)
        waiting.filter(is_over).update(dropped_at=now)
    oldest = waiting.filter(pk__in=list(waiting.values_list("pk", flat=True)[: target.batch_size]))
    # Read them only once they are claimed, since until then `gpulse.alerts.notifications.grouping` may take them back.
    oldest.update(is_claimed=True)
    batch = list(oldest)
    return batch[:1] if batch and batch[0].refusals else batch


def _notice(notification: Notification, target: ReceiverConfig) -> Notice:
    earlier: list[IncidentPayload] = []
    if target.is_stateful and notification.incident_id:
        same = Notification.objects.filter(receiver_id=notification.receiver_id, incident_id=notification.incident_id)
        before = (
            same.filter(Q(is_claimed=True) | Q(sent_at__isnull=False), pk__lt=notification.pk)
            .order_by("-pk")
            .values_list("payload", flat=True)
        )
        earlier = [IncidentPayload.model_validate(payload) for payload in before[:_MAX_EARLIER]]
    return Notice(notification.key, notification.kind, notification.payload, earlier)


def _notices_to_resend(receiver: Receiver, now: datetime) -> list[Notice]:
    """Return the last accepted notification of each incident that is open or has just resolved, to be sent again."""
    is_current = Q(incident__isnull=False, incident__resolved_at=None) | Q(
        incident__resolved_at__gte=now - _RESOLVED_RESENT_FOR
    )
    accepted = receiver.notifications.filter(is_current, sent_at__isnull=False)
    last = accepted.order_by().values("incident_id").annotate(last=Max("pk")).values("last")
    return [
        Notice(notification.key, notification.kind, notification.payload)
        for notification in Notification.objects.filter(pk__in=last)
    ]
