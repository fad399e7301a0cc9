"""Claims the platform polls that are due, runs them on the outbound event loop, and records their results."""

import asyncio
import logging
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from django.db import transaction
from django.utils import timezone

from endpoints import history
from endpoints.models import Endpoint
from endpoints.replicas import sync_replicas
from endpoints.spec import EndpointSpec, Timing
from gpulse.clients.platforms import PLATFORMS
from gpulse.clients.platforms.base import PlatformError, PlatformSnapshot, PollContext
from gpulse.clients.platforms.fetch import unexpected_response
from gpulse.core.runtime.background import run_in_database_thread
from gpulse.core.timeseries import store

logger = logging.getLogger(__name__)

_DEADLINE = timedelta(seconds=40)  # for all the requests of one poll
LEASE = _DEADLINE + timedelta(seconds=5)
_EARLY = timedelta(milliseconds=500)


@dataclass(frozen=True)
class PlatformJob:
    endpoint_id: int
    spec: EndpointSpec
    timing: Timing
    earlier: PlatformSnapshot | None
    claimed_at: datetime
    lease_until: datetime
    secret: str = field(repr=False)


def claim_readings(now: datetime) -> list[PlatformJob]:
    due, until = Endpoint.objects.filter(platform_due_at__lte=now + _EARLY), now + LEASE
    if not due.exists():  # checked first, to avoid taking SQLite's single write lock
        return []
    with transaction.atomic():
        rows, defaults = list(due.select_for_update(skip_locked=True, no_key=True)), Timing.load()
        Endpoint.objects.filter(pk__in=[row.pk for row in rows]).update(platform_due_at=until)
    return [
        PlatformJob(row.pk, row.spec, row.timing(defaults), row.platform.snapshot, now, until, row.credentials.platform)
        for row in rows
    ]


async def read_platform(
    spec: EndpointSpec, secret: str, earlier: PlatformSnapshot | None, now: datetime
) -> PlatformSnapshot:
    """Poll the endpoint's platform. Every failure is raised as a PlatformError."""
    assert spec.platform_name and spec.platform
    platform = PLATFORMS[spec.platform_name]
    try:
        async with asyncio.timeout(_DEADLINE.total_seconds()):
            return await platform.read(PollContext(spec.platform, secret, now, earlier))
    except TimeoutError:
        raise PlatformError(f"{platform.title} was not read within {_DEADLINE.total_seconds():g} s") from None
    except PlatformError:
        raise
    except Exception as error:
        # Log only the error's type: its message may quote the response, and with it a secret.
        logger.error("Reading %s for %s failed with %s", platform.title, spec.name, type(error).__name__)
        raise unexpected_response(platform.title) from None


async def run_reading(job: PlatformJob, delay_seconds: float = 0) -> None:
    await asyncio.sleep(delay_seconds)
    result: PlatformSnapshot | PlatformError
    try:
        result = await read_platform(job.spec, job.secret, job.earlier, timezone.now())
    except PlatformError as error:
        result = error
    await run_in_database_thread(record_reading, job, result, timezone.now())


@transaction.atomic
def record_reading(job: PlatformJob, result: PlatformSnapshot | PlatformError, at: datetime) -> None:
    row = Endpoint.objects.select_for_update().filter(pk=job.endpoint_id, platform_due_at=job.lease_until).first()
    if row is None or at > job.lease_until:  # during the poll, the endpoint changed or gpulse was suspended
        return
    row.platform_due_at = job.claimed_at + job.timing.interval
    if isinstance(result, PlatformError):
        row.platform.add_error(str(result), at)
        sync_replicas(row, at)
        row.platform_due_at = max(
            row.platform_due_at,
            at + timedelta(seconds=result.retry_after_seconds or 0) + _EARLY * bool(result.retry_after_seconds),
        )
    else:
        row.platform.add_snapshot(result, at, job.timing.interval)
        sync_replicas(row, at)
        store.add(history.queue_samples(row, at))
    row.platform_json = row.platform.model_dump_json(exclude_defaults=True)
    row.save(update_fields=["platform_json", "platform_due_at"])
