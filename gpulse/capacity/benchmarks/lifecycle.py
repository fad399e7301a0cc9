"""A run's changes of state. Each is a conditional row update, so any process may attempt any of them at any time."""

from datetime import datetime, timedelta

from django.db import IntegrityError, transaction
from django.db.models import F, QuerySet

from endpoints.load_tests import record_load_test
from endpoints.models import Change, Endpoint
from endpoints.snapshot import load_snapshot
from gpulse.bench.messages import RunOrder
from gpulse.capacity.benchmarks.request import MAX_RUN_DURATION, RunRequest
from gpulse.capacity.benchmarks.schemas import RunSpec
from gpulse.capacity.benchmarks.setups import setup_of
from gpulse.capacity.benchmarks.target import RunRefused, target_of, view_by_id, view_named
from gpulse.capacity.models import Run, RunState
from gpulse.common.errors import InputError
from gpulse.core.audit import changes
from gpulse.core.db.row_locks import lock_against_deletion

MAX_QUEUE_WAIT, HEARTBEAT_TIMEOUT = timedelta(minutes=2), timedelta(seconds=45)
_WARN_AFTER = timedelta(seconds=10)
_NO_WORKER = "Is a `gpulse worker` serving the queue gpulse.bench, and `gpulse beat` running?"


def queue_run(request: RunRequest, actor: str, now: datetime) -> Run:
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
        raise RunRefused(f"{endpoint.row.name} already has a run under way; wait for it, or cancel it") from None


def lock_endpoint(endpoint: Endpoint) -> None:
    """Keep the endpoint from being removed until the transaction that gives it a run ends."""
    if not lock_against_deletion(Endpoint.objects.filter(pk=endpoint.pk)):
        raise InputError(f"the endpoint {endpoint.name} has just been removed")


def _around(now: datetime, margin: timedelta) -> tuple[datetime, datetime]:
    """A stored time that is far in the future is from before the clock stepped back, and as stale as an old one."""
    return now - margin, now + margin


def waiting_runs(now: datetime) -> QuerySet[Run]:
    """Not those that have waited too long: nobody is expecting their load any more."""
    return Run.objects.filter(state=RunState.QUEUED, created_at__range=_around(now, MAX_QUEUE_WAIT))


def claim_run(run_id: int, now: datetime) -> RunOrder | None:
    """The endpoint is read anew, since its address, its key and its permission may have changed in the meantime."""
    unclaimed = waiting_runs(now).filter(pk=run_id)
    if (run := unclaimed.first()) is None or (wish := run.wish) is None:
        return None
    try:
        if (endpoint := view_by_id(load_snapshot(now), run.endpoint_id)) is None:
            raise RunRefused("its endpoint was removed")
        target = target_of(endpoint, wish.replica)
    except InputError as error:
        unclaimed.update(state=RunState.FAILED, reason=f"It could not start: {error}.", ended_at=now)
        return None
    row, setup = endpoint.row, setup_of(endpoint, target.replicas)
    access = row.credentials.access(row.spec)
    with transaction.atomic():
        if not lock_against_deletion(Endpoint.objects.filter(pk=row.pk)):
            return None  # the next attempt fails the run, and says why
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
    return RunOrder(plan=wish.plan, url=target.url, access=access, longest_seconds=MAX_RUN_DURATION.total_seconds())


def cancel_run(run: Run, actor: str, now: datetime) -> None:
    """Cancelling one that is over changes nothing, so that a script's clean-up can always run."""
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
    unwanted = Run.objects.filter(state=RunState.QUEUED).exclude(created_at__range=_around(now, MAX_QUEUE_WAIT))
    silent = Run.objects.filter(state=RunState.RUNNING).exclude(heartbeat_at__range=_around(now, HEARTBEAT_TIMEOUT))
    if unwanted.exists():  # an update that changes nothing would still queue for SQLite's write lock
        unwanted.update(state=RunState.FAILED, reason=f"Nothing took it, so it never began. {_NO_WORKER}", ended_at=now)
    if silent.exists():
        reason = "The gpulse process that ran it died or froze. It will not start again by itself."
        silent.update(state=RunState.LOST, reason=reason, ended_at=F("heartbeat_at"))


def status_reason(run: Run, now: datetime) -> str:
    """Why it ended as it did, or why it seems not to move. It needs no worker, since there may be none."""
    if run.state == RunState.QUEUED and now - run.created_at > _WARN_AFTER:
        return f"No worker has taken it. {_NO_WORKER} It is given up after two minutes."
    if run.state == RunState.RUNNING and run.heartbeat_at and now - run.heartbeat_at > _WARN_AFTER:
        return "The gpulse process that runs it has gone silent."
    if run.state == RunState.RUNNING and run.cancelled_by:
        return f"{run.cancelled_by} has asked it to stop."
    return run.reason
