"""The periodic job that starts the probes which are due."""

from django.utils import timezone

from gpulse.core.runtime import background
from probes.due_work import find_due_work
from probes.pacing import ON_TICKS
from probes.platforms import claim_readings, run_reading
from probes.prober import run_all
from probes.queue_jobs import dispatch_queue_jobs
from probes.relayed import record_relayed_probes
from probes.schedule import claim_checks, claim_generations

_READING_GAP_SECONDS = 0.005


def dispatch_probes() -> None:
    """Hand the work that is due to the outbound event loop, without waiting for it."""
    now = timezone.now()
    due = find_due_work(now + ON_TICKS.ahead)
    if due.relays:
        record_relayed_probes(now)
    for is_due, claim in ((due.checks, claim_checks), (due.generations, claim_generations)):
        if is_due and (jobs := claim(now, ON_TICKS)):
            background.submit(run_all(jobs))
    if due.platforms:
        for position, reading in enumerate(claim_readings(now)):
            background.submit(run_reading(reading, position * _READING_GAP_SECONDS))
        dispatch_queue_jobs(now)
