"""Periodic jobs of the endpoints app."""

from django.conf import settings

from endpoints.models import Change, Replica, UptimeInterval
from gpulse.core.clock_steps import retention_now
from gpulse.core.timeseries.store import to_ms


def expire_endpoint_history() -> None:
    """Delete the changes, uptime intervals and retired replicas that are older than the rollup retention."""
    oldest = retention_now() - settings.ROLLUP_RETENTION
    Change.objects.filter(at__lt=oldest).delete()
    UptimeInterval.objects.filter(end_ms__lt=to_ms(oldest)).delete()
    Replica.objects.filter(retired_at__lt=oldest).delete()
