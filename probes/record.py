"""Writes the results of health checks and generation probes into their replicas, and schedules the next ones."""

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
from probes import replica_cache
from probes.schedule import CheckJob, GenerationJob, ReplicaJob, unwatched_since

logger = logging.getLogger(__name__)

_OUTCOMES = {
    Health.OK: ProbeOutcome.ANSWERED,
    Health.UNCLEAR: ProbeOutcome.REFUSED,
    Health.FAILING: ProbeOutcome.FAILED,
}


class ReplicaUpdate(Protocol):
    """Something that a health check or a generation probe has to record."""

    @property
    def job(self) -> ReplicaJob: ...

    def add_to(self, replica: Replica) -> list[Sample]:
        """Apply the update to the replica in memory, and return the samples to store."""


@transaction.atomic
def write(updates: Sequence[ReplicaUpdate]) -> None:
    """Apply the updates in order, in the same few statements however many there are."""
    by_replica, changed, samples = defaultdict(list), [], []
    for update in updates:
        by_replica[update.job.replica_id].append(update)
    for replica in replica_cache.locked(Replica.objects.filter(pk__in=list(by_replica))):
        try:
            draft = replica_cache.editable_copy(replica)
            added = [update.add_to(draft) for update in by_replica[replica.pk] if _is_still_claimed(draft, update.job)]
            if added:
                draft.observation_json = draft.observation.model_dump_json(exclude_defaults=True)
                changed.append(draft)
                samples += [sample for new_samples in added for sample in new_samples]
        except Exception:
            logger.exception("A result for %s cannot be recorded", replica.endpoint.name)
    replica_cache.save(changed, samples)


def _is_still_claimed(replica: Replica, job: ReplicaJob) -> bool:
    """Return False if the replica was changed or claimed again while the probe ran, which makes the result stale."""
    return bool(getattr(replica, job.due_field) == job.lease_until)


@dataclass(frozen=True)
class CheckFinished:
    job: CheckJob
    check: HealthCheck
    at: datetime
    started_at: datetime

    def add_to(self, replica: Replica) -> list[Sample]:
        at = self.at
        observation = replica.observation = replica.observation.not_after(at)
        if since := unwatched_since(observation.checked_at, self.job.timing, self.started_at):
            observation.add_gap(since, self.started_at)
        earlier, was_timed_by_checks = observation.model_copy(), is_timed_by_checks(replica)
        observation.add_check(self.check, at, boot_id(), self.started_at)
        if why_no_generation(replica) or was_timed_by_checks != is_timed_by_checks(replica):
            observation.forget_generations()
        samples = [history.check_sample(replica, earlier, observation, at)]
        if is_timed_by_checks(replica) and self.check.health != Health.OFFLINE:
            result = _as_probe(self.check)
            observation.add_probe(ProbeResult(at=at, result=result))
            samples.append(history.generation_sample(replica, result, at))
        replica.check_due_at = self.job.claimed_at + self.job.timing.interval
        return samples


def _as_probe(check: HealthCheck) -> Generation:
    outcome = _OUTCOMES.get(check.health, ProbeOutcome.UNREACHABLE)
    return Generation(outcome=outcome, detail=check.detail, ttft_ms=check.response_ms, total_ms=check.response_ms)


@dataclass(frozen=True)
class ProbeInterrupted:
    """Replaces a result that is invalid because gpulse was suspended or had lost its own network."""

    job: ReplicaJob
    start: datetime
    end: datetime

    def add_to(self, replica: Replica) -> list[Sample]:
        observation = replica.observation
        observation.add_gap(self.start, self.end)
        if isinstance(self.job, CheckJob):
            replica.check_due_at = self.end
        else:
            observation.own = observation.own.ending(None, self.end)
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
