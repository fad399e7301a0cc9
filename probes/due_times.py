"""Brings forward any due time that is further off than its interval or a lease can explain.

Such a time was written before a clock was set back. Evaluation normally corrects for that, but misses a jump that
happens on another machine, or while evaluation is stopped.
"""

from datetime import datetime, timedelta

from endpoints.models import Endpoint, Replica
from endpoints.snapshot_loader import ENDPOINTS
from endpoints.spec import Timing
from fleet.models import Node
from probes import exporter_scrapes, platforms, schedule

_SLACK = timedelta(seconds=10)


def release_distant_due_times(now: datetime) -> None:
    defaults, endpoints, soon = Timing.load(), ENDPOINTS.read(), now + _SLACK
    timings = {pk: row.timing(defaults) for pk, row in endpoints.items()}

    replicas = Replica.objects.filter(retired_at=None).values_list(
        "pk", "endpoint_id", "check_due_at", "generation_due_at"
    )
    for pk, endpoint_id, check_at, generation_at in replicas:
        if (timing := timings.get(endpoint_id)) and (
            (check_at or now) > soon + max(timing.interval, schedule.CHECK_LEASE)
            or (generation_at or now) > soon + max(timing.probe_interval, schedule.generation_lease(timing))
        ):
            Replica.objects.filter(pk=pk).update(check_due_at=now, generation_due_at=now)

    for pk, due_at in Endpoint.objects.filter(platform_due_at__gt=soon + platforms.LEASE).values_list(
        "pk", "platform_due_at"
    ):
        if (
            pk in endpoints
            and due_at
            and due_at > soon + timings[pk].interval
            and not _was_told_to_wait(endpoints[pk], now)
        ):
            Endpoint.objects.filter(pk=pk).update(platform_due_at=now)

    for pk, interval, due_at in Node.objects.filter(scrape_due_at__gt=soon + exporter_scrapes.LEASE).values_list(
        "pk", "interval", "scrape_due_at"
    ):
        if due_at and due_at > soon + interval:
            Node.objects.filter(pk=pk).update(scrape_due_at=now)


def _was_told_to_wait(endpoint: Endpoint, now: datetime) -> bool:
    """Return whether a distant due time may be valid, because the last poll failed and may have had a Retry-After.

    A failed poll that is dated in the future does not count, since it predates a clock jump.
    """
    record = endpoint.platform
    return bool(record.error) and record.tried_at is not None and record.tried_at <= now + _SLACK
