"""A restored database remembers a moment that has passed. None of that may be paged as news."""

from datetime import datetime, timedelta

from django.db.models import Q

from alerts.models import Incident, Notification, Suspicion
from core.models import Heartbeat
from endpoints.models import Replica
from fleet.models import Engine, Node

# Up to this age it is a move, and what was wrong then is taken to be wrong still, as after a restart.
FRESH_FOR = timedelta(minutes=30)


def settle(taken_at: datetime, now: datetime) -> int:
    """Returns how many incidents were closed."""
    # Nothing has been watched since, so no silence or finding has lasted.
    Heartbeat.objects.all().delete()
    Suspicion.objects.all().delete()
    waiting = Notification.objects.filter(Notification.WAITING)
    if now - taken_at <= FRESH_FOR:
        # An end is still owed to whoever was told of the beginning.
        is_over = Q(incident__resolved_at__isnull=False)
        for unheard in waiting.filter(is_over, kind=Notification.Kind.FIRING):
            waiting.filter(incident=unheard.incident_id, receiver=unheard.receiver_id).delete()
        waiting.filter(is_over).exclude(kind=Notification.Kind.RESOLVED).delete()
        return 0
    waiting.delete()
    _forget_what_was_running(taken_at)
    resolution = "It was open in a backup that was restored. If it is still so, a new incident opens."
    incidents = list(Incident.objects.filter(resolved_at=None).only("pk"))
    for incident in incidents:
        incident.record("resolved", resolution, now)
    Incident.objects.filter(resolved_at=None).update(resolved_at=taken_at, resolution=resolution)
    return len(incidents)


def _forget_what_was_running(taken_at: datetime) -> None:
    """Otherwise every engine that was replaced since would seem to exit at the next report or probe."""
    Engine.objects.filter(ended_at=None).update(ended_at=taken_at)
    Node.objects.update(inventory_digest="")  # so that the next report brings back those that still run
    Replica.objects.update(observation_json="{}")
