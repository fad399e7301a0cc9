"""Adds what only the server knows to a poll that has lost pods, and lets an operator accept such a loss."""

from datetime import datetime, timedelta

from django.db import transaction
from django.utils import timezone

from endpoints.discovery.retirement import retire_endpoints
from endpoints.latency.history import TrafficHistory, serving_replicas
from endpoints.models import Endpoint
from endpoints.served_models import mark_lost_models
from endpoints.spec import Timing
from gpulse.clients.platforms.base import Disappearance, PlatformSnapshot
from gpulse.clients.platforms.kubernetes.roles import forget_split
from gpulse.common.errors import InputError

_JUST_BEFORE = timedelta(minutes=15)
_DAY = timedelta(days=1)
_TOKENS_PER_REQUEST = 50  # for an engine that counts no requests; more than a probe takes
_MAX_STRAY_REQUESTS = 2  # probes that could not be told from users' requests


def add_loss_evidence(row: Endpoint, snapshot: PlatformSnapshot, timing: Timing, now: datetime) -> None:
    """Complete a snapshot before it is stored. This makes no query unless pods are gone."""
    mark_lost_models(row, snapshot.workloads)
    if (gone := snapshot.disappearance) and gone.was_in_use is None:
        gone.was_in_use = _had_requests(row, timing, now - _JUST_BEFORE, now)
        gone.was_used_that_day = gone.was_in_use or _had_requests(row, timing, now - _DAY, now)
    if (gone := snapshot.prefill_disappearance) and not gone.has_served_since:
        gone.has_served_since = _has_taken_prompts(row, gone, timing, now)


def _had_requests(row: Endpoint, timing: Timing, start: datetime, end: datetime) -> bool:
    ids = [replica.pk for replica in serving_replicas([row.pk], start)]
    traffic = TrafficHistory(ids, start, end, only=()).total()
    # The replicas count a probe through the gateway as a user's request.
    probes = traffic.seconds / timing.probe_interval.total_seconds() if row.spec.gateway_url else 0
    requests = traffic.counters.get("completed", traffic.counters.get("generation_tokens", 0) / _TOKENS_PER_REQUEST)
    return requests > probes + _MAX_STRAY_REQUESTS


def _has_taken_prompts(row: Endpoint, gone: Disappearance, timing: Timing, now: datetime) -> bool:
    # The first health check after the pods went also covers some time before that.
    if (start := max(gone.at + timing.interval, now - _JUST_BEFORE)) >= now:
        return False
    ids = [replica.pk for replica in serving_replicas([row.pk], now)]
    return TrafficHistory(ids, start, now, only=()).total().counters.get("prompt_tokens", 0) > 0


def has_acceptable_loss(row: Endpoint) -> bool:
    if (snapshot := row.platform.snapshot) is None:
        return False
    has_lost_model = any(workload.is_lost for workload in snapshot.workloads)
    return has_lost_model or _has_lost_every_pod(row) or _has_lost_prefill(snapshot)


def _has_lost_every_pod(row: Endpoint) -> bool:
    snapshot = row.platform.snapshot
    return bool(row.discovery_key and snapshot and not snapshot.instances and snapshot.desired is None)


def _has_lost_prefill(snapshot: PlatformSnapshot) -> bool:
    roles = {instance.role for instance in snapshot.instances}
    return "decode" in roles and "prefill" not in roles and any(part.name == "prefill" for part in snapshot.parts)


@transaction.atomic
def accept_loss(endpoint: Endpoint) -> None:
    """Stop expecting the workload, model or prefill role whose pods are gone. It is watched again if it returns."""
    row, now = Endpoint.objects.select_for_update().filter(pk=endpoint.pk).first(), timezone.now()
    if row is None or not has_acceptable_loss(row) or (snapshot := row.platform.snapshot) is None:
        raise InputError(f"{endpoint.name} has lost no workload, model or prefill role that could be accepted as gone")
    if _has_lost_every_pod(row):
        retire_endpoints([row.pk], "an operator accepted that its workload is gone", now)
        return
    snapshot.workloads = [workload for workload in snapshot.workloads if not workload.gone_at]
    if _has_lost_prefill(snapshot):
        forget_split(snapshot)
    # A new due time also discards a poll in flight, which would bring the loss back.
    row.platform_json, row.platform_due_at = row.platform.model_dump_json(exclude_defaults=True), now
    row.save(update_fields=["platform_json", "platform_due_at"])
