"""Gathers from the database what the assessment of each endpoint needs."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

from django.db.models import Max

from endpoints.models import Change, State
from endpoints.snapshot import EndpointView, Picture, ReplicaView
from gpulse.capacity.benchmarks.measured import SETTINGS, last_sweeps
from gpulse.capacity.demand.answer import Demand, Question, Status
from gpulse.capacity.demand.assess import Subject, assess
from gpulse.capacity.load import STEP_SECONDS, each_load

LOOKBACK = timedelta(weeks=8)


def serving_replicas(view: EndpointView) -> list[ReplicaView]:
    """One that is down counts, since it is meant to come back. A router does not."""
    replicas = [one for one in view.replicas if one.row.state != State.DRAINING]
    return [one for one in replicas if one.runs_engine] or replicas


def subjects_of(views: Sequence[EndpointView], now: datetime) -> Iterator[Subject]:
    """In the order of `views`. The window that is under way is left out, since a few readings make a false peak."""
    rows, end = (
        [view.row for view in views],
        datetime.fromtimestamp(now.timestamp() // STEP_SECONDS * STEP_SECONDS, UTC),
    )
    sweeps = last_sweeps(rows)
    changes = Change.objects.filter(endpoint__in=rows, kind__in=SETTINGS, at__gte=end - LOOKBACK).order_by()
    changed_at = dict(changes.values_list("endpoint_id").annotate(Max("at")))
    for view, (row, load) in zip(views, each_load(rows, end - LOOKBACK, end), strict=True):
        queue = row.platform.snapshot.queue if row.platform.snapshot else None
        yield Subject(
            name=row.name,
            load=load,
            replicas=queue.max_workers if queue else len(serving_replicas(view)),
            min_ready=row.spec.min_ready,
            is_serverless=queue is not None,
            sweep=sweeps.get(row.pk),
            changed_at=changed_at.get(row.pk),
        )


def fleet_demand(picture: Picture, headroom_percent: float) -> list[Demand]:
    """The most pressing first."""
    question = Question(headroom_percent=headroom_percent)
    found = [assess(subject, question) for subject in subjects_of(picture.endpoints, picture.now)]
    return sorted(found, key=lambda one: ([*Status].index(one.run_out.status), str(one.run_out.earliest)))
