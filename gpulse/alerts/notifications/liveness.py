"""Says whether a new incident would reach people now. Heartbeat receivers are pinged only while it would."""

from datetime import datetime, timedelta

from django.db.models import Q

from gpulse.alerts.models import Notification
from gpulse.core import heartbeats

_STUCK_AFTER = timedelta(minutes=1)


def why_not_alerting(now: datetime) -> str | None:
    evaluated_at = heartbeats.last_beat(heartbeats.EVALUATION)
    if not heartbeats.is_recent(evaluated_at, now):
        return "the rules are not being evaluated"
    is_late = Notification.WAITING & Q(due_at__lte=now - _STUCK_AFTER)
    # A receiver that refuses every message has no backlog, but it pages nobody either.
    is_lost = Q(refused_at__isnull=False, incident__resolved_at=None, receiver__last_error__gt="")
    stuck = Notification.objects.filter(is_late | is_lost, sent_at=None, receiver__retired_at=None)
    name = stuck.values_list("receiver__name", flat=True).first()
    return f"alerts are not reaching {name}" if name else None
