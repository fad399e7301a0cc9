"""Runs claimed probes on the outbound event loop, where a hung endpoint holds a socket and nothing else."""

import asyncio
import logging
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from django.utils import timezone

from gpulse.clients.generation_probe import ProbePrompt, generate
from gpulse.clients.health_check import check_server
from gpulse.clients.http import Fault
from gpulse.clients.suspend_detector import SuspendDetector
from probes import batches, record
from probes.pacing import ON_TICKS
from probes.schedule import CHECK_DEADLINE, CheckJob, GenerationJob, ReplicaJob, generation_deadline

logger = logging.getLogger(__name__)

_WAITING_UPDATES_PER_STUCK_AFTER = 12
# A replica's health check and generation probe often fall due together, and would slow each other.
_AFTER_THE_CHECK_SECONDS = 0.4
# Health checks that start within this time run together, which saves a fifth of their cost in loop iterations.
_CHECK_ALIGNMENT_SECONDS = 0.1


async def run_all(jobs: Sequence[CheckJob | GenerationJob]) -> None:
    """Run the jobs concurrently, each at its planned start."""
    now = timezone.now()
    await asyncio.gather(*(_run(job, min(job.claimed_at - now, ON_TICKS.ahead).total_seconds()) for job in jobs))


async def _run(job: CheckJob | GenerationJob, delay_seconds: float) -> None:
    try:
        if isinstance(job, CheckJob):
            to_next_alignment = -job.claimed_at.timestamp() % _CHECK_ALIGNMENT_SECONDS
            await run_check(job, delay_seconds + to_next_alignment)
        else:
            await run_generation(job, delay_seconds + _AFTER_THE_CHECK_SECONDS)
    except Exception:
        logger.exception("A probe of %s failed", job.spec.name)


async def run_check(job: CheckJob, delay_seconds: float = 0) -> None:
    await asyncio.sleep(delay_seconds)
    with SuspendDetector() as detector:
        started_at = timezone.now()
        check = await check_server(
            job.url,
            access=job.access,
            engine=job.spec.engine,
            health_path=job.spec.health_path,
            metrics_url=None if job.url == job.spec.gateway_url else job.spec.metrics_url,
            known=job.known,
            identify=job.identify,
            deadline_seconds=CHECK_DEADLINE.total_seconds(),
        )
        update = _gap(job, detector) or record.CheckFinished(job, check, timezone.now(), started_at)
    await batches.write(update)


async def run_generation(job: GenerationJob, delay_seconds: float = 0) -> None:
    """Send one generation probe. While it waits for tokens, record that periodically, so that a stall shows early."""
    await asyncio.sleep(delay_seconds)
    prompt = ProbePrompt(job.spec.probe_prompt, job.spec.expect, job.spec.probe_max_tokens)
    batches.add(record.ProbeSent(job, prompt.token_limit))
    pause = max(job.timing.stuck_after / _WAITING_UPDATES_PER_STUCK_AFTER, timedelta(seconds=1))
    with SuspendDetector() as detector:
        sent_at, text_came = timezone.now(), asyncio.Event()
        probe = asyncio.create_task(
            generate(
                job.url,
                job.model,
                access=job.access,
                path=job.path,
                question=prompt,
                on_text=text_came.set,
                deadline_seconds=generation_deadline(job.timing).total_seconds(),
            )
        )
        try:
            while True:
                is_done = (await asyncio.wait([probe], timeout=pause.total_seconds()))[0]
                at = timezone.now()
                if (gap := _gap(job, detector)) or is_done:
                    break
                if not text_came.is_set():
                    batches.add(record.ProbeStillWaiting(job, sent_at, at))
                text_came.clear()
        finally:
            probe.cancel()
    if gap or probe.result().fault == Fault.OFFLINE:
        await batches.write(gap or record.ProbeInterrupted(job, sent_at, at))
    else:
        await batches.write(record.ProbeFinished(job, probe.result(), sent_at, at))


def _gap(job: ReplicaJob, detector: SuspendDetector) -> record.ProbeInterrupted | None:
    """Return an interruption in place of the result if this process was suspended while the probe ran."""
    suspended_at = detector.suspended_at
    return (
        record.ProbeInterrupted(job, datetime.fromtimestamp(suspended_at, UTC), timezone.now())
        if suspended_at
        else None
    )
