"""The job that learns each endpoint's usual latency from its history, and stores it for `latency-baseline`."""

import logging
import time
from datetime import UTC, datetime, timedelta

from django.db import InterfaceError, OperationalError
from django.utils import timezone

from endpoints.backfill.service import backfilled_samples, endpoints_with_samples
from endpoints.latency.history import serving_replicas
from endpoints.latency.model.baseline import UsualLatency
from endpoints.latency.model.samples import LoadSamples, load_samples
from endpoints.latency.slo.objectives import LATENCIES, Source
from endpoints.load_tests import has_recent_load_test
from endpoints.snapshot import EndpointView
from endpoints.snapshot_loader import load_stored_snapshot
from gpulse.alerts.evaluation.rule_state import RuleStateStore
from gpulse.alerts.models import Incident, PendingAlert, RuleState
from gpulse.alerts.rules import service_level
from gpulse.alerts.rules.latency_baseline import Baseline, LatencyBaseline, setup_of
from gpulse.alerts.rules.lost_replicas import endpoint_subject
from gpulse.core.db import bulk
from gpulse.core.db.locks import exclusive

logger = logging.getLogger(__name__)

_RULE = LatencyBaseline.name
EVERY_SECONDS = 60
_BUDGET_SECONDS = 0.3  # of CPU in a run. The endpoints that it leaves out come first in the next
_MIN_AGE = timedelta(minutes=45)
_LOOKBACK = timedelta(days=1)
_MIN_REFRESH = timedelta(minutes=10)
_MAX_REFRESH = timedelta(hours=1)
_TIME_TO_NOTICE = timedelta(minutes=5)  # a slowdown that began this recently may have no pending alert yet
_MAX_RAW_SPAN = timedelta(hours=2)
_RAW_STEP = timedelta(minutes=5)
_ROLLUP_STEP = timedelta(minutes=10)
_MAX_REPLICAS = 16


def learn_baselines() -> None:
    with exclusive("latency-baselines") as held:
        if held:
            update_baselines(timezone.now())


def update_baselines(now: datetime) -> None:
    snapshot, due = load_stored_snapshot(now), []
    states = RuleStateStore()
    states.begin_pass(is_full=True)
    slow_since = dict(PendingAlert.objects.filter(rule=_RULE).values_list("subject", "since"))
    slow_since |= Incident.objects.filter(rule=_RULE, resolved_at=None).values_list("subject", "began_at")
    backfilled = endpoints_with_samples(now)
    for endpoint in snapshot.endpoints:
        if not service_level.serving_replicas(endpoint) or has_recent_load_test(endpoint, now):
            continue
        subject = endpoint_subject(endpoint)
        earlier = states.peek(_RULE, subject, Baseline)
        if (baseline := earlier.following(setup_of(endpoint), now)) != earlier:
            _store(subject, baseline)
        is_due = _is_due(baseline, now, is_backfilled=endpoint.row.pk in backfilled)
        if is_due and not (subject in slow_since and baseline.fitted_at):
            due.append((endpoint, subject, baseline))
    deadline = time.thread_time() + _BUDGET_SECONDS
    for endpoint, subject, baseline in sorted(due, key=lambda item: item[2].fitted_at or item[2].since or now):
        baseline.fitted_at = now
        try:
            since, end = baseline.since or now, slow_since.get(subject, now) - _TIME_TO_NOTICE
            samples = _healthy_samples(endpoint, since, end)
            if endpoint.row.pk in backfilled:
                past = backfilled_samples(endpoint.row.pk).between(end - _LOOKBACK, since)
                samples = LoadSamples.joined([past, samples])
                if len(past):
                    baseline.backfilled_since = datetime.fromtimestamp((past.time - past.seconds).min(), UTC)
            baseline.latencies = baseline.latencies | _learnt(samples)
        except (OperationalError, InterfaceError):
            raise
        except Exception:
            logger.exception("The latency baseline of %s could not be learnt", endpoint.row.name)
        if subject in slow_since and not baseline.latencies:  # an earlier release's incident, which nothing can clear
            baseline = Baseline(setup=baseline.setup, since=now)
        _store(subject, baseline)
        if time.thread_time() > deadline:
            break
    snapshot.release_references()


def _is_due(baseline: Baseline, now: datetime, *, is_backfilled: bool) -> bool:
    if baseline.since is None or baseline.changed_at or (now - baseline.since < _MIN_AGE and not is_backfilled):
        return False
    refresh = min(max((now - baseline.since) / 6, _MIN_REFRESH), _MAX_REFRESH)
    return baseline.fitted_at is None or now - baseline.fitted_at >= refresh


def _healthy_samples(endpoint: EndpointView, since: datetime, end: datetime) -> LoadSamples:
    """Return up to a day of samples, without those of the rule's own incidents."""
    start = max(since, end - _LOOKBACK)
    step = _RAW_STEP if end - start <= _MAX_RAW_SPAN else _ROLLUP_STEP
    replicas = sorted(serving_replicas([endpoint.row.pk], start), key=lambda row: row.retired_at is not None)
    samples = load_samples([row.pk for row in replicas[:_MAX_REPLICAS]], start, end, step)
    incidents = Incident.objects.filter(rule=_RULE, endpoint_pk=endpoint.row.pk, resolved_at__gt=start)
    for began_at, resolved_at in incidents.values_list("began_at", "resolved_at"):
        samples = samples.outside(began_at - _TIME_TO_NOTICE, resolved_at or end)
    return samples


def _learnt(samples: LoadSamples) -> dict[str, UsualLatency]:
    return {
        f"{source} {latency}": usual
        for source in (Source.SERVED, Source.PROBES)
        for latency in LATENCIES
        if (usual := UsualLatency.learn(samples, latency, is_probed=source is Source.PROBES))
    }


def _store(subject: str, baseline: Baseline) -> None:
    text = baseline.model_dump_json(exclude_defaults=True)
    bulk.upsert([RuleState(rule=_RULE, subject=subject, value_json=text)], ["rule", "subject"], "value_json")
