"""Tells whether the loss of a deploy that was `worse` is over."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from endpoints.changes.history import DeployHistory, as_if_uncached
from endpoints.changes.like_load import compare_setups
from endpoints.changes.recording import current_traits
from endpoints.changes.rollout import Rollout, changes_prefix_cache
from endpoints.changes.verdict import LATENCIES, MIN_KV_LOSS, MIN_LOSS, errors_figure
from endpoints.latency.model.comparison import Ratio
from endpoints.latency.model.offered_load import Latency
from endpoints.latency.model.samples import WARM_UP, LoadSamples, load_samples
from endpoints.models import Change, Deploy
from endpoints.snapshot import EndpointView, ReplicaView
from endpoints.state.status import AVAILABLE_STATES
from gpulse.protocol.changes import Figure, Verdict

_RECENT = timedelta(minutes=5)
_MIN_REQUESTS = 20


def is_over(deploy: Deploy, rollout: Rollout, changes: Sequence[Change], endpoint: EndpointView, now: datetime) -> bool:
    """Return whether the deploy has been undone, or every figure that it made worse is back to what it was."""
    if endpoint.row.state not in AVAILABLE_STATES:
        return False
    if _is_rolled_back(changes, endpoint):
        return True
    untouched = rollout.old_at.keys() - rollout.new.keys()
    replicas = [replica for replica in endpoint.probed if replica.row.pk not in untouched]
    if not replicas:  # the canary has been removed
        return bool(endpoint.probed)
    figures = deploy.assessment.figures
    if figures.kv_capacity.verdict == Verdict.WORSE and not _has_kv_capacity(replicas, rollout, figures.kv_capacity):
        return False
    slower = [name for name in LATENCIES if getattr(figures, name).verdict == Verdict.WORSE]
    has_errors = figures.errors.verdict == Verdict.WORSE
    if not slower and not has_errors:
        return True
    old = DeployHistory(deploy, rollout).old(LoadSamples.joined([]))
    since = datetime.fromtimestamp(rollout.ended_at, UTC) if rollout.ended_at else deploy.started_at
    recent = load_samples([replica.row.pk for replica in replicas], max(now - _RECENT, since + WARM_UP), now)
    if changes_prefix_cache(changes):
        old, recent = as_if_uncached(old), as_if_uncached(recent)
    if has_errors and (recent.requests.sum() < _MIN_REQUESTS or not _has_old_errors(old, recent, figures.errors)):
        return False
    ratios = compare_setups(old, recent).by_latency if slower else {}
    return all(name in ratios and _has_recovered(name, ratios[name], getattr(figures, name)) for name in slower)


def _is_rolled_back(changes: Sequence[Change], endpoint: EndpointView) -> bool:
    traits = current_traits(endpoint)
    values = [(change, traits.get(change.kind, [])) for change in changes if change.after]
    return bool(values) and all(change.before in now and change.after not in now for change, now in values)


def _has_kv_capacity(replicas: Sequence[ReplicaView], rollout: Rollout, loss: Figure) -> bool:
    return all(
        known.tokens > (1 - MIN_KV_LOSS) * rollout.kv_tokens_before.get(replica.row.pk, loss.before or 0)
        for replica in replicas
        if (known := replica.observation.kv_capacity)
    )


def _has_old_errors(old: LoadSamples, recent: LoadSamples, loss: Figure) -> bool:
    errors = errors_figure(old, recent)
    return errors.change_percent is not None and errors.change_percent < min((loss.change_percent or 0) / 4, 1)


def _has_recovered(name: Latency, ratio: Ratio, loss: Figure) -> bool:
    """Return whether the latency is near the old one, and surely under what the deploy made it.

    A probe's short prompt may miss what slows users' requests, so probes end only a loss that probes showed.
    """
    if ratio.is_probed and not loss.reason:
        return False
    lost = 1 + (loss.change_percent or 0) / 100
    return ratio.value < max(MIN_LOSS[name] ** 0.5, min(lost**0.2, MIN_LOSS[name])) and ratio.high < lost
