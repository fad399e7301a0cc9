"""A run's state transitions. Each is a conditional row update, so any process can safely attempt one at any time."""

from datetime import datetime, timedelta

from django.db import IntegrityError, transaction
from django.db.models import F, QuerySet

from endpoints.load_tests import record_load_test
from endpoints.models import Change, Endpoint
from endpoints.snapshot_loader import load_snapshot
from gpulse.bench.messages import RunOrder
from gpulse.capacity.benchmarks.request import MAX_RUN_DURATION, RunRequest
from gpulse.capacity.benchmarks.schemas import RunSpec
from gpulse.capacity.benchmarks.settings_diff import setup_of
from gpulse.capacity.benchmarks.target import RunRefused, target_of, view_by_id, view_named
from gpulse.capacity.models import Run, RunState
from gpulse.common.errors import InputError
from gpulse.core.audit import changes
from gpulse.core.db.row_locks import lock_against_deletion

MAX_QUEUE_WAIT = timedelta(minutes=2)
HEARTBEAT_TIMEOUT = timedelta(seconds=45)
_WARN_AFTER = timedelta(seconds=10)
_NO_WORKER = "Is a `gpulse worker` serving the queue gpulse.bench, and is Redis running?"


def queue_run(request: RunRequest, actor: str, now: datetime) -> Run:
    """Create a queued run. Raise RunRefused if the endpoint already has an active one."""
    endpoint = view_named(request.endpoint, now)
    target, plan = target_of(endpoint, request.replica), request.plan(endpoint)
    expire_stale_runs(now)
    try:
        with transaction.atomic():
            lock_endpoint(endpoint.row)
            return Run.objects.create(
                endpoint=endpoint.row,
                endpoint_name=endpoint.row.name,
                is_sweep=request.sweep,
                label=request.label,
                created_by=actor,
                created_at=now,
                dated_at=now,
                request=RunSpec(plan=plan, replica=request.replica).model_dump(mode="json"),
                target_url=target.url,
            )
    except IntegrityError:
        raise RunRefused(f"{endpoint.row.name} already has an active run; wait for it, or cancel it") from None


def lock_endpoint(endpoint: Endpoint) -> None:
    """Lock the endpoint against deletion until the transaction ends."""
    if not lock_against_deletion(Endpoint.objects.filter(pk=endpoint.pk)):
        raise InputError(f"the endpoint {endpoint.name} has just been removed")


def _around(now: datetime, margin: timedelta) -> tuple[datetime, datetime]:
    """Return the time range from `margin` before now to `margin` after now.

    The range has an upper end because a stored time far in the future was written before the clock was set back, and is
    as stale as an old one.
    """
    return now - margin, now + margin


def waiting_runs(now: datetime) -> QuerySet[Run]:
    """Return the queued runs that may still start.

    A run that has waited longer than MAX_QUEUE_WAIT is left out, since nobody expects its load any more.
    """
    return Run.objects.filter(state=RunState.QUEUED, created_at__range=_around(now, MAX_QUEUE_WAIT))


def claim_run(run_id: int, now: datetime) -> RunOrder | None:
    """Mark a queued run as running, and return the RunOrder for its child process, or None if it cannot start.

    The endpoint is read again, since its URL, API key and `allow_benchmarks` may have changed while the run was queued.
    """
    unclaimed = waiting_runs(now).filter(pk=run_id)
    if (run := unclaimed.first()) is None or (run_spec := run.spec) is None:
        return None
    try:
        if (endpoint := view_by_id(load_snapshot(now), run.endpoint_id)) is None:
            raise RunRefused("its endpoint was removed")
        target = target_of(endpoint, run_spec.replica)
    except InputError as error:
        unclaimed.update(state=RunState.FAILED, reason=f"It could not start: {error}.", ended_at=now)
        return None
    row, setup = endpoint.row, setup_of(endpoint, target.replicas)
    # A snapshot reads endpoints before replicas, so an edit in between would pair the old API key with the new URL.
    stored = Endpoint.objects.filter(pk=row.pk).values_list("settings", "encrypted_credentials").first()
    if stored != (row.settings, row.encrypted_credentials):
        return claim_run(run_id, now)
    access = row.credentials.access(row.spec)
    with transaction.atomic():
        if not lock_against_deletion(Endpoint.objects.filter(pk=row.pk)):
            return None  # the endpoint was deleted; the next attempt marks the run as failed, with the reason
        if not unclaimed.update(
            state=RunState.RUNNING,
            started_at=now,
            heartbeat_at=now,
            target_url=target.url,
            replicas=len(target.replicas) or None,
            setup_json=setup.model_dump(),
        ):
            return None
        record_load_test(row.pk, now)
        Change.objects.create(
            endpoint=row, at=now, kind="benchmark", summary=f"{run.created_by} started benchmark run {run.pk}"
        )
    return RunOrder(plan=run_spec.plan, url=target.url, access=access, longest_seconds=MAX_RUN_DURATION.total_seconds())


def cancel_run(run: Run, actor: str, now: datetime) -> None:
    """Cancel a queued run, or ask a running one to stop.

    A run that has ended is left as it is, so a script's clean-up step can always call this.
    """
    changes.watch(run)
    row = Run.objects.filter(pk=run.pk, cancelled_by="")
    reason = f"{actor} cancelled it before it began."
    if not row.filter(state=RunState.QUEUED).update(
        state=RunState.CANCELLED, cancelled_by=actor, reason=reason, ended_at=now
    ):
        row.filter(state=RunState.RUNNING).update(cancelled_by=actor)


def delete_run(run: Run) -> None:
    if run.is_active:
        raise RunRefused(f"run {run.pk} is {run.state}; cancel it first")
    run.delete()


def expire_stale_runs(now: datetime) -> None:
    """Fail the runs that no worker claimed in time, and mark those with no recent heartbeat as lost."""
    unclaimed = Run.objects.filter(state=RunState.QUEUED).exclude(created_at__range=_around(now, MAX_QUEUE_WAIT))
    lost = Run.objects.filter(state=RunState.RUNNING).exclude(heartbeat_at__range=_around(now, HEARTBEAT_TIMEOUT))
    # Check first, because an update that matches nothing would still wait for SQLite's write lock.
    if unclaimed.exists():
        unclaimed.update(
            state=RunState.FAILED, reason=f"No worker claimed it, so it never started. {_NO_WORKER}", ended_at=now
        )
    if lost.exists():
        reason = "The gpulse process that ran it died or froze. The run is not retried."
        lost.update(state=RunState.LOST, reason=reason, ended_at=F("heartbeat_at"))


def status_reason(run: Run, now: datetime) -> str:
    """Return why the run ended, or why it seems stalled.

    The reason is computed on read rather than stored, since there may be no worker running to store it.
    """
    if run.state == RunState.QUEUED and now - run.created_at > _WARN_AFTER:
        return f"No worker has taken it. {_NO_WORKER} It fails after two minutes in the queue."
    if run.state == RunState.RUNNING and run.heartbeat_at and now - run.heartbeat_at > _WARN_AFTER:
        return "The gpulse process that runs it has stopped sending heartbeats."
    if run.state == RunState.RUNNING and run.cancelled_by:
        return f"{run.cancelled_by} has asked it to stop."
    return run.reason
