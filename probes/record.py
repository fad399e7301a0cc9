"""Writes what a probe saw into its replica, and schedules the next one."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from django.db import transaction

from endpoints import history
from endpoints.models import Replica
from endpoints.observations.observation import ProbeResult
from endpoints.probe_policy import is_timed_by_checks, why_no_generation
from gpulse.clients.generation_probe import Generation, ProbeOutcome
from gpulse.clients.health_check import Health, HealthCheck
from gpulse.core.models import Sample
from gpulse.core.runtime.machine import boot_id
from probes import rows
from probes.schedule import CheckJob, GenerationJob, ReplicaJob, unwatched_since

logger = logging.getLogger(__name__)

_OUTCOMES = {
    Health.OK: ProbeOutcome.ANSWERED,
    Health.UNCLEAR: ProbeOutcome.REFUSED,
    Health.FAILING: ProbeOutcome.FAILED,
}


class ReplicaUpdate(Protocol):
    @property
    def job(self) -> ReplicaJob: ...

    def add_to(self, replica: Replica) -> list[Sample]:
        """Changes the replica in memory."""


@transaction.atomic
def write(notes: Sequence[ReplicaUpdate]) -> None:
    """In their order, and in the same few statements however many there are."""
    by_replica, changed, samples = defaultdict(list), [], []
    for note in notes:
        by_replica[note.job.replica_id].append(note)
    for replica in rows.locked(Replica.objects.filter(pk__in=list(by_replica))):
        try:
            draft = rows.editable_copy(replica)
            added = [note.add_to(draft) for note in by_replica[replica.pk] if _is_still_claimed(draft, note.job)]
            if added:
                draft.observation_json = draft.observation.model_dump_json(exclude_defaults=True)
                changed.append(draft)
                samples += [sample for some in added for sample in some]
        except Exception:
            logger.exception("A result for %s cannot be recorded", replica.endpoint.name)
    rows.save(changed, samples)


def _is_still_claimed(replica: Replica, job: ReplicaJob) -> bool:
    """If it was changed or claimed again while the probe ran, the result is stale."""
    return bool(getattr(replica, job.due_field) == job.lease_until)


@dataclass(frozen=True)
class CheckFinished:
    job: CheckJob
    check: HealthCheck
    at: datetime
    started_at: datetime

    def add_to(self, replica: Replica) -> list[Sample]:
        at = self.at
        seen = replica.observation = replica.observation.not_after(at)
        if since := unwatched_since(seen.checked_at, self.job.timing, self.started_at):
            seen.add_gap(since, self.started_at)
        earlier, was_timed_by_checks = seen.model_copy(), is_timed_by_checks(replica)
        seen.add_check(self.check, at, boot_id(), self.started_at)
        if why_no_generation(replica) or was_timed_by_checks != is_timed_by_checks(replica):
            seen.forget_generations()
        samples = [history.check_sample(replica, earlier, seen, at)]
        if is_timed_by_checks(replica) and self.check.health != Health.OFFLINE:
            result = _as_probe(self.check)
            seen.add_probe(ProbeResult(at=at, result=result))
            samples.append(history.generation_sample(replica, result, at))
        replica.check_due_at = self.job.claimed_at + self.job.timing.interval
        return samples


def _as_probe(check: HealthCheck) -> Generation:
    outcome = _OUTCOMES.get(check.health, ProbeOutcome.UNREACHABLE)
    return Generation(outcome=outcome, detail=check.detail, ttft_ms=check.response_ms, total_ms=check.response_ms)


@dataclass(frozen=True)
class ProbeInterrupted:
    """In place of a result that our own sleep, or our own network, has spoilt."""

    job: ReplicaJob
    start: datetime
    end: datetime

    def add_to(self, replica: Replica) -> list[Sample]:
        seen = replica.observation
        seen.add_gap(self.start, self.end)
        if isinstance(self.job, CheckJob):
            replica.check_due_at = self.end
        else:
            seen.own = seen.own.ending(None, self.end)
            replica.generation_due_at = max(self.end, self.job.claimed_at + self.job.timing.probe_interval)
        return []


@dataclass(frozen=True)
class ProbeSent:
    job: GenerationJob
    token_limit: int

    def add_to(self, replica: Replica) -> list[Sample]:
        replica.observation.own = replica.observation.own.sending(self.token_limit, self.job.lease_until)
        return []


@dataclass(frozen=True)
class ProbeStillWaiting:
    job: GenerationJob
    sent_at: datetime
    at: datetime

    def add_to(self, replica: Replica) -> list[Sample]:
        replica.observation.add_waiting(self.sent_at, self.at)
        return []


@dataclass(frozen=True)
class ProbeFinished:
    job: GenerationJob
    result: Generation
    sent_at: datetime
    at: datetime

    def add_to(self, replica: Replica) -> list[Sample]:
        replica.observation.add_generation(self.result, self.sent_at, self.at)
        replica.generation_due_at = self.job.claimed_at + self.job.timing.probe_interval
        return [history.generation_sample(replica, self.result, self.at)]


def record_check(job: CheckJob, check: HealthCheck, at: datetime, started_at: datetime | None = None) -> None:
    write([CheckFinished(job, check, at, started_at or job.claimed_at)])


def record_waiting(job: GenerationJob, sent_at: datetime, at: datetime) -> None:
    write([ProbeStillWaiting(job, sent_at, at)])


def record_generation(job: GenerationJob, result: Generation, sent_at: datetime, at: datetime) -> None:
    write([ProbeFinished(job, result, sent_at, at)])
