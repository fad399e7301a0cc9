"""The periodic jobs that start the probes, platform polls and scrapes that are due, and record their results."""

from collections.abc import Sequence

from django.utils import timezone

from probes import record
from probes.child.messages import Event
from probes.due_work import find_due_work
from probes.exporter_scrapes import ScrapeJob, claim_scrapes
from probes.pacing import ON_TICKS
from probes.platforms import PlatformJob, claim_readings
from probes.process import JobRunner
from probes.queue_jobs import ProbeJobStep, claim_steps
from probes.relayed import record_relayed_probes
from probes.schedule import claim_checks, claim_generations


def _record_each(events: Sequence[tuple[PlatformJob | ProbeJobStep | ScrapeJob, Event]]) -> None:
    for job, event in events:
        job.record(event)


_PROBES = JobRunner(record.write, batch_size=1000)
_POLLS = JobRunner(_record_each)


def dispatch_probes() -> None:
    """Record the probes' results, and hand the probe process the work that is due, without waiting for that work."""
    _PROBES.record_events()
    now = timezone.now()
    due = find_due_work(now + ON_TICKS.ahead)
    if due.relays:
        record_relayed_probes(now)
    if due.probes:
        # Each claim has its own transaction. If one updated a replica twice, PostgreSQL would check the foreign key
        # again, and could deadlock with whoever has locked the endpoint.
        for claim in (claim_checks, claim_generations):
            _PROBES.start(claim(now, ON_TICKS))
    if due.platforms:
        _POLLS.start(claim_readings(now))
        _POLLS.start(claim_steps(now))
    if due.exporters:
        _POLLS.start(claim_scrapes(now, ON_TICKS))


def record_polls() -> None:
    """Record the platform polls and scrapes that have ended.

    Each takes a transaction of its own, so waiting for a tick would save nothing, and would make the tick slow.
    """
    _POLLS.record_events()
