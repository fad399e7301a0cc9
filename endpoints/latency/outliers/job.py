"""The job that examines every endpoint's replicas, and stores their verdicts and the figures of their starts."""

import logging
import time
from datetime import datetime, timedelta

from django.db import InterfaceError, OperationalError, transaction
from django.utils import timezone

from endpoints.latency.outliers import decay
from endpoints.latency.outliers.decay import StartFigures
from endpoints.latency.outliers.examination import WARM_UP, Examination, started_at
from endpoints.latency.outliers.peers import NORMAL
from endpoints.latency.outliers.verdict import DECAY_MEASURES, SlowReplicaFinding, SpeedVerdict
from endpoints.latency.recent import WINDOW
from endpoints.load_tests import has_recent_load_test
from endpoints.models import Replica, ReplicaStart
from endpoints.snapshot import FleetSnapshot, ReplicaView
from endpoints.snapshot_loader import load_stored_snapshot
from gpulse.core.db.locks import exclusive
from gpulse.core.db.row_locks import lock_against_deletion

logger = logging.getLogger(__name__)

EVERY_SECONDS = 30
_BUDGET_SECONDS = 0.2  # of CPU in a run. The endpoints that it leaves out come first in the next
_GROSS_SPREAD = 2
_START_BUDGET_SECONDS = 0.1
_STARTS_ALWAYS_READ = 4  # in a run, however long they take
_RETRY_START_AFTER = timedelta(minutes=2)
_START_LOOKBACK = timedelta(hours=1)
_MIN_RECENT_REQUESTS = decay.MIN_START_REQUESTS * WINDOW / _START_LOOKBACK
_FORGET_AFTER = timedelta(minutes=30)  # a finding that can be neither confirmed nor cleared


class SlowReplicaFinder:
    """Not thread-safe. What it keeps between runs only orders and paces its work."""

    def __init__(self) -> None:
        self._examined_at: dict[int, datetime] = {}  # by endpoint id
        self._start_tried_at: dict[int, datetime] = {}  # by replica id, as is the next
        self._unconfirmed_since: dict[int, datetime] = {}

    def run(self, now: datetime) -> None:
        snapshot = load_stored_snapshot(now)
        starts = _stored_starts(snapshot)
        endpoints = (view for view in snapshot.endpoints if not has_recent_load_test(view, now))
        examinations = sorted((Examination(view, starts, now) for view in endpoints), key=self._priority)
        deadline = time.thread_time() + _BUDGET_SECONDS
        for examination in examinations:
            self._examined_at[examination.endpoint.row.pk] = now
            try:
                for replica in examination.endpoint.replicas:
                    self._judge(replica, examination, now)
            except (OperationalError, InterfaceError):
                raise
            except Exception:
                logger.exception("The replicas of %s could not be compared", examination.endpoint.row.name)
            if time.thread_time() > deadline:
                break
        self._record_starts(examinations, {pk for pk, start in starts.items() if start.is_current}, now)
        self._forget_removed(snapshot)
        snapshot.release_references()

    def _priority(self, examination: Examination) -> float:
        """Put first the endpoint that has waited longest. A new gross difference counts as a long wait."""
        endpoint = examination.endpoint
        examined_at = self._examined_at.get(endpoint.row.pk)
        is_urgent = examination.spread >= _GROSS_SPREAD and not any(
            view.row.speed.finding for view in endpoint.replicas
        )
        return (examined_at.timestamp() if examined_at else 0) - is_urgent * 10 * EVERY_SECONDS

    def _judge(self, replica: ReplicaView, examination: Examination, now: datetime) -> None:
        pk, stored = replica.row.pk, replica.row.speed
        earlier = stored.finding.measure if stored.finding else None
        verdict = SpeedVerdict(state="unconfirmed", finding=stored.finding) if stored.finding else stored
        for measure, result in examination.results(pk, earlier) if pk in examination.serving else ():
            if isinstance(result, SlowReplicaFinding):
                verdict = SpeedVerdict(state="slow", finding=result)
                break
            if result == NORMAL and measure == earlier:
                verdict = SpeedVerdict(state="recovered")
        if verdict.state != "unconfirmed":
            self._unconfirmed_since.pop(pk, None)
        elif abs(now - self._unconfirmed_since.setdefault(pk, now)) >= _FORGET_AFTER:
            verdict = SpeedVerdict()
        if verdict.state == "slow" and stored.state != "slow":  # look again before the alert fires
            self._examined_at.pop(examination.endpoint.row.pk, None)
        if verdict != stored:
            Replica.objects.filter(pk=pk).update(speed_json=verdict.model_dump_json(exclude_defaults=True))

    def _record_starts(self, examinations: list[Examination], done: set[int], now: datetime) -> None:
        tried = self._start_tried_at
        wanted = [
            (examination, pk)
            for examination in examinations
            for pk, replica in examination.serving.items()
            if pk not in done
            and examination.recent[pk].counters.get("completed", 0) >= _MIN_RECENT_REQUESTS
            and not _has_several_processes(replica)
            and abs(now - tried.setdefault(pk, now)) >= _RETRY_START_AFTER
        ]
        deadline = time.thread_time() + _START_BUDGET_SECONDS
        for count, (examination, pk) in enumerate(sorted(wanted, key=lambda pair: tried[pair[1]])):
            if count >= _STARTS_ALWAYS_READ and time.thread_time() > deadline:
                break
            tried[pk] = now
            _record_start(examination, pk, now)

    def _forget_removed(self, snapshot: FleetSnapshot) -> None:
        endpoints, replicas = {view.row.pk for view in snapshot.endpoints}, {view.row.pk for view in snapshot.replicas}
        for times, current in (
            (self._examined_at, endpoints),
            (self._start_tried_at, replicas),
            (self._unconfirmed_since, replicas),
        ):
            for pk in times.keys() - current:
                del times[pk]


def _stored_starts(snapshot: FleetSnapshot) -> dict[int, StartFigures]:
    replicas, found = {replica.row.pk: replica for replica in snapshot.replicas}, {}
    rows = ReplicaStart.objects.filter(replica__retired_at=None).values_list("pk", "taken_at", "figures_json")
    for pk, taken_at, text in rows:
        if (replica := replicas.get(pk)) and not _has_several_processes(replica):
            found[pk], started = StartFigures.model_validate_json(text), started_at(replica, snapshot.now)
            found[pk].is_current = started is None or started < taken_at
    return found


def _has_several_processes(replica: ReplicaView) -> bool:
    """Return whether its URL is a load balancer's, so that no one process's start can be followed."""
    processes = (totals.process_started_at for totals in replica.observation.baselines if not totals.seems_replaced)
    metrics = replica.observation.metrics
    return metrics is not None and any(started != metrics.process_started_at for started in processes)


def _record_start(examination: Examination, pk: int, now: datetime) -> None:
    replica, since = examination.serving[pk], now - _START_LOOKBACK
    samples, started = examination.samples(pk, since), started_at(replica, now)
    if samples.requests.sum() < decay.MIN_START_REQUESTS:
        return
    if samples.time[-1] - samples.time[0] + samples.seconds[0] < decay.START_SPAN.total_seconds():
        return
    is_from_launch = started is not None and samples.time[0] < (started + WARM_UP + decay.START_SPAN).timestamp()
    figures = StartFigures.of(samples, is_from_launch=is_from_launch)
    with transaction.atomic():
        if lock_against_deletion(row := Replica.objects.filter(pk=pk)):
            fields = {"taken_at": now, "figures_json": figures.model_dump_json(), "samples_json": decay.packed(samples)}
            ReplicaStart.objects.update_or_create(replica_id=pk, defaults=fields)
            # A restart did not cure it. Against the new start it would seem to have recovered.
            if (finding := replica.row.speed.finding) and finding.measure in DECAY_MEASURES:
                row.update(speed_json="{}")


_FINDER = SlowReplicaFinder()


def find_slow_replicas() -> None:
    with exclusive("slow-replicas") as held:
        if held:
            _FINDER.run(timezone.now())
