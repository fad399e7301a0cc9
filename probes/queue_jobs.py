"""Sends, polls and cancels a serverless endpoint's probe job, which the user opts in to with a daily budget.

Each step is stored before its request is sent, so a crash cannot spend more than the budget.
"""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Literal

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from endpoints.models import Endpoint
from endpoints.serverless.queue_record import ProbeJob, ProbeJobState
from endpoints.serverless.view import ServerlessView
from endpoints.spec import Timing
from gpulse.clients.platforms.runpod import jobs
from gpulse.clients.platforms.runpod.jobs import JobResponse
from gpulse.clients.platforms.settings import RunPodSettings
from probes.child.messages import Call, Event, Finished
from probes.child.requests import run_poll

_LEASE = timedelta(seconds=20)
_AFTER_A_FAULT = timedelta(seconds=30)
_LAST_POLL_MARGIN = timedelta(seconds=5)  # before the job's TTL ends, after which RunPod forgets it
_CANCEL_FOR = timedelta(hours=1)  # by then the job's TTL has long since ended it
Action = Literal["send", "poll", "cancel"]


@dataclass(frozen=True)
class ProbeJobStep:
    endpoint_id: int
    action: Action
    settings: RunPodSettings
    job: ProbeJob
    charge: float
    interval: timedelta
    secret: str = field(repr=False)

    @property
    def request(self) -> partial[Any]:
        if self.action == "send":
            return partial(jobs.send, self.settings, self.secret, self.job.give_up_at - self.job.sent_at)
        assert self.job.id
        return partial(jobs.poll if self.action == "poll" else jobs.cancel, self.settings, self.secret, self.job.id)

    def call(self) -> Call:
        return Call(f"request to {self.action} a RunPod job", timezone.now(), partial(run_poll, self.request))

    def record(self, event: Event) -> None:
        if isinstance(event, Finished):  # a lost step may have reached RunPod, so it waits for its short lease to end
            record_step(self, event.result, event.at)


def claim_steps(now: datetime) -> list[ProbeJobStep]:
    # An outstanding job must be cancelled even if its budget has been removed.
    has_job = Q(settings__has_key="runpod", platform_json__contains='"give_up_at"')
    rows = list(Endpoint.objects.filter(Q(settings__runpod__has_key="daily_probe_budget") | has_job))
    steps, defaults = [], Timing.load() if rows else Timing()
    for row in rows:
        endpoint = ServerlessView.of(row, row.timing(defaults))
        step = _next_step(endpoint, now) if endpoint else None
        # Compare and swap: of two workers that read the same record, only one takes the step.
        unchanged = Endpoint.objects.filter(pk=row.pk, platform_json=row.platform_json)
        if step and unchanged.update(platform_json=row.platform.model_dump_json(exclude_defaults=True)):
            steps.append(step)
    return steps


def _next_step(endpoint: ServerlessView, now: datetime) -> ProbeJobStep | None:
    """Return the step that is due, if any, and update the record in memory to what must be stored before it."""
    probing, budget, charge = endpoint.record.probing, endpoint.probe_budget, 0.0
    if probing.due_at and now < probing.due_at:
        return None
    action: Action
    if (job := probing.outstanding) and job.id:
        action = "cancel" if job.is_given_up or budget is None else "poll"
    elif budget and job is None and _is_probe_job_due(endpoint, budget.spacing, now):
        action, charge = "send", budget.worst_case
        charged = probing.charged_on(now.date()) + charge
        if not budget.jobs_per_day or round(charged, 6) > (endpoint.settings.daily_probe_budget or 0):
            return None
        job = probing.job = ProbeJob(sent_at=now, give_up_at=now + budget.ttl)
        probing.day, probing.charged = now.date(), charged
    else:
        return None
    probing.due_at, row = now + _LEASE, endpoint.row
    return ProbeJobStep(
        row.pk, action, endpoint.settings, job, charge, endpoint.timing.interval, row.credentials.platform
    )


def _is_probe_job_due(endpoint: ServerlessView, spacing: timedelta, now: datetime) -> bool:
    platform, record, queue = endpoint.row.platform, endpoint.record, endpoint.queue
    if platform.why_unknown(now, endpoint.timing.interval) or queue.waiting or queue.running or queue.max_workers == 0:
        return False
    last = record.probing.job
    # Wait before sending a probe job, since a user's job may prove that the endpoint works.
    if now - (platform.watched_since or now) < endpoint.timing.stuck_after:
        return False
    tried_at = last.sent_at if last and not last.was_throttled else None
    return all(now - at >= spacing for at in (record.proven_at, tried_at) if at)


@transaction.atomic
def record_step(step: ProbeJobStep, response: JobResponse, at: datetime) -> None:
    row = Endpoint.objects.select_for_update().filter(pk=step.endpoint_id).first()
    probing = row.platform.queue.probing if row and row.platform.queue else None
    if not (row and probing and (job := probing.outstanding) and job.sent_at == step.job.sent_at):
        return
    wait = step.interval if response.status else max(step.interval, _AFTER_A_FAULT)
    probing.due_at = at + (timedelta(seconds=response.retry_after_seconds or 0) or wait)
    job.status, job.detail = response.status or job.status, response.problem
    job.delay_ms, job.execution_ms = response.delay_ms, response.execution_ms
    if step.action == "send":
        _record_sending(probing, job, step, response)
    elif response.status in ("COMPLETED", "FAILED", "TIMED_OUT"):
        job.outcome = "completed" if response.status == "COMPLETED" else "failed"
    elif response.status == "CANCELLED" or response.is_gone or at > job.give_up_at + _CANCEL_FOR:
        # RunPod keeps a result only briefly, so a job that is gone may have completed while gpulse was down.
        job.outcome, job.is_counted = "given-up" if job.is_given_up else "lost", True
    elif step.action == "cancel" and response.status:
        job.outcome = "given-up" if job.is_given_up else "lost"
    elif at >= job.give_up_at - _LAST_POLL_MARGIN:
        job.is_given_up = True
    if response.status:
        probing.due_at = at if job.is_given_up else min(probing.due_at, job.give_up_at - _LAST_POLL_MARGIN)
    job.ended_at = at if job.outcome else None
    row.platform_json = row.platform.model_dump_json(exclude_defaults=True)
    row.save(update_fields=["platform_json"])


def _record_sending(probing: ProbeJobState, job: ProbeJob, step: ProbeJobStep, response: JobResponse) -> None:
    """Record the response to sending a job. With no id and no refusal, the job may be queued, so it stays charged."""
    job.id = response.job_id
    if response.was_rejected:
        job.outcome, job.is_counted, job.was_throttled = "not-sent", True, bool(response.retry_after_seconds)
        probing.charged = max(probing.charged - step.charge, 0)
