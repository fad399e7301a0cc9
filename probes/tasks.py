"""The periodic job that records the results of probes, and starts those that are due."""

from django.utils import timezone

from probes import platforms, queue_jobs, record
from probes.due_work import find_due_work
from probes.pacing import ON_TICKS
from probes.process import JobRunner
from probes.relayed import record_relayed_probes
from probes.schedule import claim_probes

_PROBES = JobRunner(record.write, batch_size=1000)
_PLATFORM_POLLS = JobRunner(platforms.record_events)
_QUEUE_JOBS = JobRunner(queue_jobs.record_events)


def dispatch_probes() -> None:
    """Record what the probe process has reported, and hand it the work that is due, without waiting for that work."""
    _PROBES.record_events()
    _PLATFORM_POLLS.record_events()
    _QUEUE_JOBS.record_events()
    now = timezone.now()
    due = find_due_work(now + ON_TICKS.ahead)
    if due.relays:
        record_relayed_probes(now)
    if due.probes:
        _PROBES.start(claim_probes(now, ON_TICKS))
    if due.platforms:
        _PLATFORM_POLLS.start(platforms.claim_readings(now))
        _QUEUE_JOBS.start(queue_jobs.claim_steps(now))
