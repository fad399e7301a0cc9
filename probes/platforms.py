"""Claims the platform polls that are due, and records their results."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from django.db import transaction

from endpoints import history
from endpoints.losses import add_loss_evidence
from endpoints.models import Endpoint
from endpoints.replicas import sync_replicas
from endpoints.snapshot_loader import ENDPOINTS
from endpoints.spec import EndpointSpec, Timing
from gpulse.clients.platforms import PLATFORMS
from gpulse.clients.platforms.base import PlatformError, PlatformSnapshot, PollContext
from gpulse.clients.platforms.poll import DEADLINE_SECONDS, read_platform
from gpulse.core.timeseries import store
from probes.child.messages import MAX_DELAY, Call, Event, Finished, Lost
from probes.child.requests import run_poll

LEASE = timedelta(seconds=DEADLINE_SECONDS + 5)
_EARLY = timedelta(milliseconds=500)
_GAP = timedelta(milliseconds=5)  # between the starts of polls that are claimed together


@dataclass(frozen=True)
class PlatformJob:
    endpoint_id: int
    spec: EndpointSpec
    timing: Timing
    poll: PollContext[Any]
    claimed_at: datetime
    lease_until: datetime

    @property
    def request(self) -> partial[Any]:
        return partial(read_platform, PLATFORMS[self.spec.platform_name or ""], self.poll)

    def call(self) -> Call:
        return Call(f"platform poll of {self.spec.name}", self.poll.now, partial(run_poll, self.request, PlatformError))

    def record(self, event: Event) -> None:
        if isinstance(event, Finished):
            record_reading(self, event.result, event.at)
        elif isinstance(event, Lost):
            claimed = Endpoint.objects.filter(pk=self.endpoint_id, platform_due_at=self.lease_until)
            claimed.update(platform_due_at=event.retry_at)


def claim_readings(now: datetime) -> list[PlatformJob]:
    due, until = Endpoint.objects.filter(platform_due_at__lte=now + _EARLY), now + LEASE
    if not due.exists():  # checked first, to avoid taking SQLite's single write lock
        return []
    with transaction.atomic():
        versions = due.select_for_update(skip_locked=True, no_key=True).values_list("pk", "row_version")
        rows, defaults = ENDPOINTS.find(versions), Timing.load()
        Endpoint.objects.filter(pk__in=[row.pk for row in rows]).update(platform_due_at=until)
    jobs, gap = [], min(_GAP, MAX_DELAY / max(len(rows), 1))
    for position, row in enumerate(rows):
        assert row.spec.platform
        starts_at, engine_secrets = now + position * gap, row.credentials.access(row.spec).secrets
        poll = PollContext(
            row.spec.platform, row.credentials.platform, starts_at, row.platform.snapshot, engine_secrets
        )
        jobs.append(PlatformJob(row.pk, row.spec, row.timing(defaults), poll, now, until))
    return jobs


@transaction.atomic
def record_reading(job: PlatformJob, result: PlatformSnapshot | PlatformError, at: datetime) -> None:
    rows = ENDPOINTS.locked(Endpoint.objects.filter(pk=job.endpoint_id, platform_due_at=job.lease_until))
    if not rows or at > job.lease_until:  # during the poll, the endpoint changed or gpulse was suspended
        return
    [row] = rows
    row.reset_platform()  # the parsed record is shared with the row cache, and must not be changed
    row.platform_due_at = job.claimed_at + job.timing.interval
    if isinstance(result, PlatformError):
        row.platform.add_error(str(result), at)
        sync_replicas(row, at)
        row.platform_due_at = max(
            row.platform_due_at,
            at + timedelta(seconds=result.retry_after_seconds or 0) + _EARLY * bool(result.retry_after_seconds),
        )
    else:
        add_loss_evidence(row, result, job.timing, at)
        row.platform.add_snapshot(result, at, job.timing.interval)
        sync_replicas(row, at)
        store.add(history.queue_samples(row, at))
    row.platform_json = row.platform.model_dump_json(exclude_defaults=True)
    row.save(update_fields=["platform_json", "platform_due_at"])
    row.reset_platform()  # readers must get the stored form, since parsing it masks the platform's text
    ENDPOINTS.offer([row])
