"""Groups changes into deploys, so that a marker, the restarts and the new image of one rollout get one verdict."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta

from django.db import transaction

from endpoints.changes.result import Assessment
from endpoints.changes.rollout import MARKER, MARKER_DELAY, RESTART, Rollout, is_marker_only
from endpoints.latency.model.samples import WARM_UP
from endpoints.models import Change, Deploy, Endpoint
from endpoints.snapshot import EndpointView
from gpulse.core.db.row_locks import lock_against_deletion
from gpulse.protocol.changes import Verdict

_TOGETHER = timedelta(seconds=30)
MAX_PAUSE = timedelta(minutes=10)  # between two steps of a rollout, or between a rollout and its marker
_MAX_TRAIT_PAUSE = timedelta(minutes=5)
_MAX_CANARY_PAUSE = timedelta(minutes=30)


def group_changes(pending: Sequence[Change], endpoints: Mapping[int, EndpointView], now: datetime) -> None:
    """Add each of the changes, which come oldest first, to its endpoint's latest deploy or to a new one."""
    by_endpoint = defaultdict(list)
    for change in pending:
        by_endpoint[change.endpoint_id].append(change)
    for pk, changes in by_endpoint.items():
        with transaction.atomic():
            if pk in endpoints and lock_against_deletion(Endpoint.objects.filter(pk=pk)):
                for batch in _batches(changes):
                    _add(batch, endpoints[pk], now)


def _batches(changes: Sequence[Change]) -> Iterator[list[Change]]:
    batch: list[Change] = []
    for change in changes:
        if batch and change.at - batch[-1].at > _TOGETHER:
            yield batch
            batch = []
        batch.append(change)
    yield batch


def _add(batch: list[Change], endpoint: EndpointView, now: datetime) -> None:
    latest = Deploy.objects.filter(endpoint=endpoint.row.pk).first()
    earlier = list(latest.changes.order_by("at", "pk")) if latest else []
    if latest and earlier and _continues(latest, earlier, batch):
        deploy, rollout = latest, Rollout.of(latest)
        if is_marker_only(earlier) and not is_marker_only(batch):
            rollout.switches = {}  # the marker only announced this rollout
    else:
        if latest:
            batch = _announcing_marker(latest, earlier, batch) + batch
            _end(latest, batch[0].at)
        waiting = Assessment(reason="Waiting for traffic after the change.").model_dump_json()
        # An exit may be reported late, but the deploys must stay in order.
        at = max(batch[0].at, latest.started_at) if latest else batch[0].at
        deploy = Deploy(endpoint_id=endpoint.row.pk, started_at=at, changed_at=at, assessment_json=waiting)
        rollout, earlier = Rollout(), []
        rollout.note_kv_capacities(endpoint, at - _TOGETHER)
    rollout.track(endpoint, earlier + batch, now)
    deploy.changed_at, deploy.due_at = max(deploy.changed_at, batch[-1].at), now
    deploy.state_json = rollout.model_dump_json()
    deploy.save()
    Change.objects.filter(pk__in=[change.pk for change in batch]).update(deploy=deploy, awaits_verdict=False)


def _continues(deploy: Deploy, earlier: Sequence[Change], batch: Sequence[Change]) -> bool:
    rollout = Rollout.of(deploy)
    if any(_supersedes(change, earlier, rollout) for change in batch):
        return False
    pause = timedelta(seconds=batch[0].at.timestamp() - rollout.active_at(deploy))
    if not deploy.is_final:
        has_new_traits = any(change.after for change in batch) and not is_marker_only(earlier)
        return not deploy.assessment.is_serving or pause <= (_MAX_TRAIT_PAUSE if has_new_traits else MAX_PAUSE)
    if deploy.assessment.verdict != Verdict.WORSE:
        return False
    if is_marker_only(batch):
        return pause <= MARKER_DELAY
    # The rollout goes on past a canary that was worse, or its replicas keep crashing.
    is_same_rollout = all(change.kind == RESTART for change in batch) and not is_marker_only(earlier)
    return is_same_rollout and pause <= _MAX_CANARY_PAUSE


def _supersedes(change: Change, earlier: Sequence[Change], rollout: Rollout) -> bool:
    """Return whether the change replaces something that the deploy did, as a rollback does."""
    if change.kind != RESTART:
        return any(other.kind == change.kind and _replaces(change, other) for other in earlier)
    switch = None if is_marker_only(earlier) else rollout.new.get(change.replica_id or 0)
    return bool(switch and switch.served_at and change.at.timestamp() - switch.served_at > WARM_UP.total_seconds())


def _replaces(change: Change, other: Change) -> bool:
    """Return whether a change follows another of its kind, and is not the same step for other replicas."""
    return change.at - other.at > _TOGETHER or (change.kind != MARKER and change.before == other.after)


def _announcing_marker(deploy: Deploy, earlier: Sequence[Change], batch: Sequence[Change]) -> list[Change]:
    """Return a marker that seemed to follow the last rollout, but turns out to have announced this one."""
    if deploy.is_final or len(earlier) < 2 or any(change.kind == MARKER for change in batch):
        return []
    return [marker for marker in earlier[-1:] if marker.kind == MARKER and batch[0].at - marker.at <= _MAX_TRAIT_PAUSE]


def _end(deploy: Deploy, at: datetime) -> None:
    """End a deploy's window. If it has no verdict yet, it is due for one last look."""
    rollout = Rollout.of(deploy)
    rollout.ended_at = at.timestamp()
    deploy.state_json, deploy.due_at = rollout.model_dump_json(), deploy.due_at and at
    deploy.save(update_fields=["state_json", "due_at"])
