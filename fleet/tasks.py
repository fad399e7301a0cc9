"""Periodic jobs of the fleet app."""

from datetime import timedelta

from django.conf import settings

from fleet.ingest.availability import http_ingest
from fleet.models import Engine, Event
from gpulse.core.clock_steps import retention_now

_ENDED_ENGINE_RETENTION = timedelta(days=7)


def beat_for_http_ingest() -> None:
    """Record that this web process can receive reports.

    Time in which no process could receive them does not count towards a node's report timeout.
    """
    http_ingest.beat()


def expire_events() -> None:
    now = retention_now()
    Event.objects.filter(at__lt=now - settings.ROLLUP_RETENTION).delete()
    Engine.objects.filter(ended_at__lt=now - _ENDED_ENGINE_RETENTION).delete()
