"""Claims the probes that are due. The claim is a row update, so any number of workers can share the work."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from operator import attrgetter
from typing import ClassVar

from django.db import transaction

from endpoints.credentials import Credentials
from endpoints.models import Endpoint, Replica
from endpoints.observations.observation import Observation
from endpoints.probe_policy import model_to_probe, why_not_checked
from endpoints.spec import EndpointSpec, Timing
from gpulse.clients.access import Access
from gpulse.clients.engines.fetcher import MAX_DEADLINES
from gpulse.clients.health_check import ServerIdentity
from gpulse.core.db import bulk
from probes import rows
from probes.pacing import AT_ONCE, Pacing

CHECK_DEADLINE = timedelta(seconds=5)
CHECK_LEASE = MAX_DEADLINES * CHECK_DEADLINE + timedelta(seconds=5)
_MAX_LATENESS = timedelta(seconds=5)  # a check that starts any later than it should follows a gap
_IDENTITY_TTL, _IDENTITY_TTL_IF_RESTARTS_SHOW = timedelta(minutes=1), timedelta(minutes=5)
_MIN_GENERATION_DEADLINE, _MAX_GENERATION_DEADLINE = timedelta(seconds=5), timedelta(minutes=2)
# Between the starts of probes that fall due together. With these, 500 fill their default intervals.
_CHECK_GAP, _GENERATION_GAP = timedelta(milliseconds=20), timedelta(milliseconds=60)


@dataclass(frozen=True)
class ReplicaJob:
    due_field: ClassVar[str]

    replica_id: int
    url: str
    spec: EndpointSpec
    timing: Timing
    claimed_at: datetime  # the start that it was claimed for, from which its next is counted
    lease_until: datetime
    access: Access


@dataclass(frozen=True)
class CheckJob(ReplicaJob):
    due_field = "check_due_at"

    known: ServerIdentity | None
    identify: bool


@dataclass(frozen=True)
class GenerationJob(ReplicaJob):
    due_field = "generation_due_at"

    model: str
    path: str


def generation_deadline(timing: Timing) -> timedelta:
    """Long enough that a slow answer is an answer, and that a thawing engine is seen at once."""
    return min(max(timing.stuck_after, _MIN_GENERATION_DEADLINE), _MAX_GENERATION_DEADLINE)


def generation_lease(timing: Timing) -> timedelta:
    return generation_deadline(timing) + CHECK_DEADLINE


def unwatched_since(checked_at: datetime | None, timing: Timing, now: datetime) -> datetime | None:
    due_at = checked_at and checked_at + timing.interval
    return due_at if due_at and now - due_at > _MAX_LATENESS else None


@transaction.atomic
def claim_checks(now: datetime, pace: Pacing = AT_ONCE) -> list[CheckJob]:
    jobs, due = [], _due(CheckJob.due_field, "interval", now, pace, _CHECK_GAP)
    for replica, timing, start in due:
        spec, seen = replica.endpoint.spec, replica.observation
        if why_not_checked(replica):
            replica.check_due_at = start + timing.interval
        elif start > now + pace.ahead:  # its settings may yet change, and another worker may take it
            replica.check_due_at = start
        else:
            until = replica.check_due_at = start + CHECK_LEASE
            access, identify = _access(replica.endpoint), _is_identity_stale(seen, start)
            jobs.append(CheckJob(replica.pk, replica.url, spec, timing, start, until, access, seen.identity, identify))
    bulk.update([replica for replica, _, _ in due], [CheckJob.due_field])
    return jobs


@transaction.atomic
def claim_generations(now: datetime, pace: Pacing = AT_ONCE) -> list[GenerationJob]:
    jobs, due = [], _due(GenerationJob.due_field, "probe_interval", now, pace, _GENERATION_GAP)
    for replica, timing, start in due:
        spec, seen, model = replica.endpoint.spec, replica.observation, model_to_probe(replica)
        if model is None and (seen.checked_at or why_not_checked(replica)):
            replica.generation_due_at = start + min(timing.interval, timing.probe_interval)
        # It follows the first check at once, or the first after a gap, in which it may have been put to sleep.
        elif model is None or unwatched_since(seen.checked_at, timing, now) or start > now + pace.ahead:
            replica.generation_due_at = start
        else:
            until = replica.generation_due_at = start + generation_lease(timing)
            access, path = _access(replica.endpoint), seen.probe_path
            jobs.append(GenerationJob(replica.pk, replica.url, spec, timing, start, until, access, model, path))
    bulk.update([replica for replica, _, _ in due], [GenerationJob.due_field])
    return jobs


def make_all_due(now: datetime) -> None:
    """For when the intervals change: the old ones may have put the next probe far off."""
    Replica.objects.update(check_due_at=now, generation_due_at=now)
    Endpoint.objects.exclude(platform_due_at=None).update(platform_due_at=now)


def _due(
    due_field: str, interval_field: str, now: datetime, pace: Pacing, gap: timedelta
) -> list[tuple[Replica, Timing, datetime]]:
    """Each with its start, and locked. What another worker is claiming is passed over."""
    wanted = Replica.objects.filter(**{f"{due_field}__lte": now + pace.ahead}, retired_at=None, hold="")
    if not (due := sorted(rows.locked(wanted, skip_locked=True), key=attrgetter(due_field))):
        return []
    defaults = Timing.load()
    timings = [replica.endpoint.timing(defaults) for replica in due]
    times = [(getattr(one, due_field), getattr(its, interval_field)) for one, its in zip(due, timings, strict=True)]
    return list(zip(due, timings, pace.starts(times, now, gap), strict=True))


def _is_identity_stale(seen: Observation, now: datetime) -> bool:
    """Where the metrics say when the process started, a restart clears the identity, and little else changes it."""
    shows_restarts = seen.metrics and seen.metrics.process_started_at and seen.metrics_at == seen.checked_at
    life = _IDENTITY_TTL_IF_RESTARTS_SHOW if shows_restarts else _IDENTITY_TTL
    return seen.identified_at is None or now - seen.identified_at > life


def _access(endpoint: Endpoint) -> Access:
    return _unsealed(endpoint.encrypted_credentials).access(endpoint.spec)


_unsealed = lru_cache(maxsize=4096)(Credentials.unseal)
