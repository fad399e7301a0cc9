"""Writes what a probe saw into its replica, and schedules the next one."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from django.db import transaction

from clients.check import Check, Health
from clients.generation import Generation, Outcome
from core.machine import boot_id
from core.models import Sample
from endpoints import history
from endpoints.models import Replica
from endpoints.observation import Probe
from endpoints.probing import is_timed_by_checks, why_no_generation
from probes import rows
from probes.schedule import CheckJob, GenerationJob, Job, unwatched_since

logger = logging.getLogger(__name__)

_OUTCOMES = {Health.OK: Outcome.ANSWERED, Health.UNCLEAR: Outcome.REFUSED, Health.FAILING: Outcome.FAILED}


class Note(Protocol):
    @property
    def job(self) -> Job: ...

    def add_to(self, replica: Replica) -> list[Sample]:
        """Changes the replica in memory."""


@transaction.atomic
def write(notes: Sequence[Note]) -> None:
    """In their order, and in the same few statements however many there are."""
    wanted = Replica.objects.filter(pk__in={note.job.replica_id for note in notes})
    replicas, changed, samples = {row.pk: row for row in rows.locked(wanted)}, {}, []
    for note in notes:
        replica = replicas.get(note.job.replica_id)
        # It was removed, changed or claimed again while the probe ran, so the result is stale.
        if replica is None or getattr(replica, note.job.due_field) != note.job.lease_until:
            continue
        try:
            replica = rows.draft(replica)
            new_samples = note.add_to(replica)
            replica.observation_json = replica.observation.model_dump_json(exclude_defaults=True)
        except Exception:
            logger.exception("A result for %s cannot be recorded", note.job.spec.name)
        else:
            replicas[replica.pk] = changed[replica.pk] = replica
            samples += new_samples
    rows.save(list(changed.values()), samples)


@dataclass(frozen=True)
class Checked:
    job: CheckJob
    check: Check
    at: datetime
    started_at: datetime

    def add_to(self, replica: Replica) -> list[Sample]:
        seen, at = replica.observation, self.at
        if since := unwatched_since(seen.checked_at, self.job.timing, self.started_at):
            seen.add_gap(since, self.started_at)
        earlier, was_timed_by_checks = seen.model_copy(), is_timed_by_checks(replica)
        seen.add_check(self.check, at, boot_id(), self.started_at)
        if why_no_generation(replica) or was_timed_by_checks != is_timed_by_checks(replica):
            seen.forget_generations()
        samples = [history.check_sample(replica, earlier, seen, at)]
        if is_timed_by_checks(replica) and self.check.health != Health.OFFLINE:
            result = _as_probe(self.check)
            seen.add_probe(Probe(at=at, result=result))
            samples.append(history.generation_sample(replica, result, at))
        replica.check_due_at = self.job.claimed_at + self.job.timing.interval
        return samples


def _as_probe(check: Check) -> Generation:
    outcome = _OUTCOMES.get(check.health, Outcome.UNREACHABLE)
    return Generation(outcome=outcome, detail=check.detail, ttft_ms=check.response_ms, total_ms=check.response_ms)


@dataclass(frozen=True)
class Gap:
    """In place of a result that our own sleep, or our own network, has spoilt."""

    job: Job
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
class Sending:
    job: GenerationJob
    token_limit: int

    def add_to(self, replica: Replica) -> list[Sample]:
        replica.observation.own = replica.observation.own.sending(self.token_limit, self.job.lease_until)
        return []


@dataclass(frozen=True)
class Waiting:
    job: GenerationJob
    sent_at: datetime
    at: datetime

    def add_to(self, replica: Replica) -> list[Sample]:
        replica.observation.add_waiting(self.sent_at, self.at)
        return []


@dataclass(frozen=True)
class Generated:
    job: GenerationJob
    result: Generation
    sent_at: datetime
    at: datetime

    def add_to(self, replica: Replica) -> list[Sample]:
        replica.observation.add_generation(self.result, self.sent_at, self.at)
        replica.generation_due_at = self.job.claimed_at + self.job.timing.probe_interval
        return [history.generation_sample(replica, self.result, self.at)]


def record_check(job: CheckJob, check: Check, at: datetime, started_at: datetime | None = None) -> None:
    write([Checked(job, check, at, started_at or job.claimed_at)])


def record_waiting(job: GenerationJob, sent_at: datetime, at: datetime) -> None:
    write([Waiting(job, sent_at, at)])


def record_generation(job: GenerationJob, result: Generation, sent_at: datetime, at: datetime) -> None:
    write([Generated(job, result, sent_at, at)])
