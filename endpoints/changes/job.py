"""The periodic job that gives changes their verdicts, and watches each regression until it is over."""

import logging
import time
from datetime import datetime, timedelta

from django.db import transaction
from django.utils import timezone

from endpoints.changes.grouping import MAX_PAUSE, group_changes
from endpoints.changes.judging import DeployJudge
from endpoints.changes.recovery import is_over
from endpoints.changes.result import REGRESSIONS, Regression
from endpoints.changes.rollout import MARKER, RESTART, Rollout, is_marker_only
from endpoints.changes.verdict import PLANNED_LOOK, look_interval
from endpoints.models import Change, Deploy, Endpoint
from endpoints.snapshot import EndpointView
from endpoints.snapshot_loader import load_snapshot
from gpulse.common.durations import describe_duration
from gpulse.core.db.locks import exclusive
from gpulse.core.db.row_locks import lock_against_deletion
from gpulse.protocol.changes import Verdict

logger = logging.getLogger(__name__)

EVERY_SECONDS = 5
MAX_WAIT = timedelta(minutes=30)  # for a verdict, from the deploy's last step
ACCEPTED_AFTER = timedelta(hours=6)
_BUDGET_SECONDS = 0.5
_MAX_PENDING = 2000
_MAX_REGRESSIONS = 50
_MAX_NAMED_CHANGES = 3


def judge_changes() -> None:
    with exclusive("verdicts") as held:
        if held:
            judge_due(timezone.now())


def judge_due(now: datetime) -> None:
    """Group the new changes, and look at the deploys that are due. Those that the budget leaves out go first next."""
    # SQLite uses the index for `IN`, but not for the bare column that Django writes for `=True`.
    awaiting = Change.objects.filter(awaits_verdict__in=[True]).exclude(kind="benchmark")
    pending = list(awaiting.order_by("at", "pk")[:_MAX_PENDING])
    due = Deploy.objects.filter(due_at__lte=now, endpoint__retired_at=None).order_by("due_at", "pk")
    if not pending and not due.exists():
        return
    snapshot = load_snapshot(now)
    try:
        endpoints = {view.row.pk: view for view in snapshot.endpoints}
        group_changes(pending, endpoints, now)
        deadline = time.monotonic() + _BUDGET_SECONDS
        for deploy in due:
            if endpoint := endpoints.get(deploy.endpoint_id):
                _look_safely(deploy, endpoint, now)
            if time.monotonic() > deadline:
                break
    finally:
        snapshot.release_references()


def _look_safely(deploy: Deploy, endpoint: EndpointView, now: datetime) -> None:
    """Look at one deploy. A failure must not keep the others from their turn."""
    try:
        _look(deploy, endpoint, now)
    except Exception:
        logger.exception("A change of %s could not be judged", endpoint.row.name)
        Deploy.objects.filter(pk=deploy.pk).update(due_at=now + MAX_WAIT / 6)


def _look(deploy: Deploy, endpoint: EndpointView, now: datetime) -> None:
    rollout, changes = Rollout.of(deploy), list(deploy.changes.order_by("at", "pk"))
    regression_before = rollout.regression
    if not rollout.ended_at:
        rollout.track(endpoint, changes, now)
    quiet = timedelta(seconds=now.timestamp() - rollout.active_at(deploy))
    if not deploy.is_final:
        _judge(deploy, rollout, changes, endpoint, now, quiet)
    elif rollout.is_watched:
        _watch(deploy, rollout, changes, endpoint, now, quiet)
    is_watched = not deploy.is_final or rollout.is_watched
    deploy.due_at = now + look_interval(quiet) if is_watched else None
    deploy.state_json = rollout.model_dump_json()
    with transaction.atomic():
        if not lock_against_deletion(Endpoint.objects.filter(pk=deploy.endpoint_id)):
            return
        deploy.save(force_update=True)
        if rollout.regression != regression_before:
            _store_regressions(deploy.endpoint_id, now)
        if is_marker_only(changes) and quiet >= PLANNED_LOOK:
            _merge_late_marker(deploy)


def _judge(
    deploy: Deploy, rollout: Rollout, changes: list[Change], endpoint: EndpointView, now: datetime, quiet: timedelta
) -> None:
    judge = DeployJudge(deploy, rollout, changes, endpoint, now)
    assessment, chart = judge.judge()
    wait = MAX_WAIT if assessment.is_serving else MAX_WAIT + endpoint.timing.start_timeout
    if assessment.verdict != Verdict.UNDECIDED:
        deploy.is_final = True
    elif rollout.ended_at or quiet >= wait:
        ending = "Another change came first." if rollout.ended_at else f"No verdict in {describe_duration(wait)}."
        deploy.is_final, assessment.reason = True, f"{ending} {assessment.reason}"
    else:
        deploy.is_final = assessment.is_serving and quiet >= PLANNED_LOOK and judge.lacks_reference
    deploy.assessment_json, deploy.chart_json = assessment.model_dump_json(), chart.model_dump_json()
    if assessment.verdict == Verdict.WORSE and assessment.is_serving:  # the outage rules page for one that does not
        rollout.regression = "pending"
        _watch(deploy, rollout, changes, endpoint, now, quiet)


def _watch(
    deploy: Deploy, rollout: Rollout, changes: list[Change], endpoint: EndpointView, now: datetime, quiet: timedelta
) -> None:
    """Open or close the regression of a deploy that is worse. A later change gets time to prove a rollback."""
    if is_over(deploy, rollout, changes, endpoint, now):
        rollout.regression, rollout.closed_at = "cleared", now.timestamp()
    elif quiet >= ACCEPTED_AFTER:
        rollout.regression, rollout.closed_at = "expired", now.timestamp()
    elif now.timestamp() - (rollout.ended_at or 0) >= PLANNED_LOOK.total_seconds():
        rollout.regression = "open"


def _merge_late_marker(deploy: Deploy) -> None:
    """Give a marker after which nothing changed the verdict of a rollout that had no marker, and ended just before."""
    earlier = Deploy.objects.filter(endpoint=deploy.endpoint_id, pk__lt=deploy.pk).first()
    if earlier is None or deploy.assessment.verdict not in (Verdict.UNCHANGED, Verdict.UNDECIDED):
        return
    rollout = Rollout.of(earlier)
    is_recent = deploy.started_at.timestamp() - rollout.active_at(earlier) <= MAX_PAUSE.total_seconds()
    if is_recent and rollout.is_watched and not earlier.changes.filter(kind=MARKER).exists():
        deploy.changes.update(deploy=earlier)
        deploy.delete()


def _store_regressions(endpoint_id: int, now: datetime) -> None:
    """Copy the endpoint's open regressions to its row, with those that have just expired."""
    regressions = []
    since = now - 2 * ACCEPTED_AFTER
    deploys = Deploy.objects.filter(endpoint=endpoint_id, is_final=True, state_json__contains='"regression":"')
    for deploy in deploys.defer("chart_json")[:_MAX_REGRESSIONS]:
        rollout = Rollout.of(deploy)
        is_expired = rollout.regression == "expired" and (rollout.closed_at or 0) > since.timestamp()
        if rollout.regression != "open" and not is_expired:
            continue
        changes = sorted(deploy.changes.order_by("at", "pk"), key=lambda change: change.kind == RESTART)
        named = [change for change in changes if change.kind != RESTART] or changes[:1]
        regression = Regression(
            change_id=changes[0].pk,
            deploy_id=deploy.pk,
            began_at=deploy.started_at,
            changes=[change.summary for change in named[:_MAX_NAMED_CHANGES]],
            assessment=deploy.assessment,
            is_expired=is_expired,
        )
        regressions.append(regression)
    Endpoint.objects.filter(pk=endpoint_id).update(regressions_json=REGRESSIONS.dump_json(regressions).decode())
