"""Works out each objective's share of good events, error budget and burn rate over a span of stored history."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from django.db.models import QuerySet
from pydantic import BaseModel, Field

from endpoints.latency.history import ObjectiveTraffic, objective_totals
from endpoints.latency.prefill import with_prefill
from endpoints.latency.served import ServedTraffic
from endpoints.latency.slo.objectives import EventCount, Objective, ObjectiveName, Source, objectives_of
from endpoints.models import Endpoint, Replica
from endpoints.roles import counted_once, prefill_before_decode
from endpoints.state.uptime import Uptime, uptimes
from gpulse.clients.serving_roles import ServingRole
from gpulse.core.db.bulk import AnyOf


class Slo(BaseModel):
    """One objective of one endpoint over a span. With no traffic and no downtime, its figures are null."""

    endpoint: str
    objective: ObjectiveName
    threshold_ms: float | None
    target_percent: float
    good_percent: float | None = None
    budget_left_percent: float | None = Field(None, description="Negative once the budget is overspent")
    burn_rate: float | None = Field(None, description="1 spends exactly the budget. Null if a miss has no budget")
    is_met: bool | None = None
    source: Literal["served", "probes", "uptime"] | None = Field(None, description="What was counted")
    is_estimate: bool = Field(False, description="The threshold is inside a bucket, or prefill's TTFT was added")
    events: int = Field(0, description="Requests or probes that were observed; for ITL, usually tokens")
    bad_events: int = 0
    down_seconds: float = Field(0, description="Time stuck or down, which counts against the objective")
    observed_seconds: float = Field(0, description="Time in which the endpoint was known to be up or down")
    start: datetime
    end: datetime


def slos_of(endpoints: Sequence[Endpoint], start: datetime, end: datetime) -> list[Slo]:
    """Return every objective of these endpoints. An objective's current settings apply to the whole span."""
    objectives = {endpoint: found for endpoint in endpoints if (found := objectives_of(endpoint.spec.objectives))}
    if not objectives:
        return []
    traffic = _traffic(list(objectives), start, end)
    uptime = uptimes(end, end - start, endpoints[0] if len(endpoints) == 1 else None)
    return [
        _slo(endpoint.name, objective, traffic[endpoint.pk], uptime[endpoint.pk], start, end)
        for endpoint, own in objectives.items()
        for objective in own
    ]


def worst_first(slos: Sequence[Slo]) -> list[Slo]:
    """Sort the missed objectives first, then by the budget that is left, and those without data last."""
    return sorted(slos, key=lambda slo: (slo.is_met is None, bool(slo.is_met), slo.budget_left_percent or 0))


def _traffic(endpoints: list[Endpoint], start: datetime, end: datetime) -> dict[int, ObjectiveTraffic]:
    """Return the traffic of each endpoint's replicas, or of its gateway if gpulse has read none of them."""
    replicas: dict[int, list[int]] = {endpoint.pk: [] for endpoint in endpoints}
    gateways: dict[int, list[int]] = defaultdict(list)
    rows = Replica.objects.filter(AnyOf("endpoint_id", list(replicas))).exclude(retired_at__lt=start).order_by()
    roles = {}
    for pk, endpoint_id, is_gateway, role in rows.values_list("pk", "endpoint_id", "is_gateway", "role"):
        (gateways if is_gateway else replicas)[endpoint_id].append(pk)
        roles[pk] = role
    split = [endpoint for endpoint in endpoints if ServingRole.PREFILL in map(roles.get, replicas[endpoint.pk])]
    replicas = {pk: counted_once(ids, roles.get) for pk, ids in replicas.items()}
    traffic = {pk: totals[0] for pk, totals in objective_totals(replicas, [(start, end)]).items()}
    if prefill := _added_prefill(split, rows):
        for pk, totals in objective_totals(prefill, [(start, end)]).items():
            traffic[pk] = with_prefill(traffic[pk], totals[0])
    if unread := {pk: ids for pk, ids in gateways.items() if _is_empty(traffic[pk])}:
        traffic |= {pk: totals[0] for pk, totals in objective_totals(unread, [(start, end)]).items()}
    return traffic


def _added_prefill(endpoints: list[Endpoint], rows: QuerySet[Replica]) -> dict[int, list[int]]:
    """Return the ids of the prefill replicas whose TTFT is added, by their endpoint's id."""
    if not endpoints:
        return {}
    replicas = defaultdict(list)
    for row in rows.filter(AnyOf("endpoint_id", [endpoint.pk for endpoint in endpoints])):
        replicas[row.endpoint_id].append(row)
    return {
        endpoint.pk: [row.pk for row in prefill_before_decode(replicas[endpoint.pk], endpoint.spec.engine)]
        for endpoint in endpoints
    }


def _is_empty(traffic: ObjectiveTraffic) -> bool:
    return not (traffic.distributions or traffic.counters or traffic.probes)


def _counted_traffic(objective: Objective, traffic: ObjectiveTraffic) -> tuple[ServedTraffic, Source]:
    """Return users' traffic if it can be judged, and otherwise the generation probes, if there are any."""
    if objective.latency:
        distribution = traffic.distribution(objective.latency)
        is_usable = distribution.has_buckets and distribution.count > 0
    else:
        is_usable = objective.cautious_count(traffic).total > 0
    if not is_usable and traffic.probes and objective.cautious_count(traffic.probes).total:
        return traffic.probes, Source.PROBES
    return traffic, Source.SERVED


def _slo(
    name: str, objective: Objective, traffic: ObjectiveTraffic, uptime: Uptime, start: datetime, end: datetime
) -> Slo:
    counted, source = _counted_traffic(objective, traffic)
    count = objective.estimated_count(counted)
    slo = Slo(
        endpoint=name,
        objective=objective.name,
        threshold_ms=round(1000 * objective.threshold_seconds, 3) if objective.latency else None,
        target_percent=objective.target_percent,
        is_estimate=objective.is_estimated(counted),
        events=round(count.total),
        bad_events=round(count.bad),
        down_seconds=uptime.down.total_seconds(),
        observed_seconds=uptime.observed.total_seconds(),
        start=start,
        end=end,
    )
    if not (count.total or uptime.down):
        return slo
    # Requests would have kept coming at their mean rate while it was down, and every one of them would have been bad.
    down_share = uptime.down / uptime.observed if uptime.down else 0
    bad_share = down_share + (1 - down_share) * count.bad_share
    slo.source = source.value if count.total else "uptime"
    slo.good_percent = round(100 * (1 - bad_share), 4)
    slo.is_met = not EventCount(bad_share, 1).is_over(objective.allowed_share)
    if objective.allowed_share:
        burn_rate = bad_share / objective.allowed_share
        slo.burn_rate, slo.budget_left_percent = round(burn_rate, 4), round(100 * (1 - burn_rate), 2) or 0.0
    else:
        slo.burn_rate, slo.budget_left_percent = (0, 100) if slo.is_met else (None, 0)
    return slo
