"""Turns an endpoint's forecast into advice: replicas to remove or add, or a setting to try first."""

from datetime import timedelta

from endpoints.snapshot import EndpointView, ReplicaView
from gpulse.capacity.forecast.endpoint import BaseForecast
from gpulse.capacity.forecast.formatting import format_amount, format_count
from gpulse.capacity.forecast.inputs import has_several_parts, serving_replicas
from gpulse.capacity.forecast.replica_capacity import replicas_for
from gpulse.capacity.forecast.schemas import CapacityBasis, ForecastQuery, ReplicaCapacity
from gpulse.capacity.right_sizing.load_limit import latency_objectives
from gpulse.capacity.right_sizing.replica_costs import ReplicaCosts
from gpulse.capacity.right_sizing.schemas import RightSizing, SizingStatus
from gpulse.capacity.right_sizing.sweep_command import sweep_command
from gpulse.common.durations import describe_duration

_DAY = timedelta(days=1)
_NEARLY_A_WEEK = timedelta(days=6.5)


def right_size(view: EndpointView, base: BaseForecast, headroom_percent: float, costs: ReplicaCosts) -> RightSizing:
    forecast = base.for_query(ForecastQuery(headroom_percent=headroom_percent), view.row.spec.min_ready)
    capacity, limit, replicas = forecast.capacity_per_replica, base.load_limit, serving_replicas(view)
    sizing = RightSizing(
        endpoint=forecast.endpoint,
        status=SizingStatus.CANNOT_TELL,
        summary="",
        unit=forecast.unit,
        peak=forecast.peak,
        history_seconds=base.peak_history_seconds,
        is_provisional=forecast.peak is not None and base.peak_history_seconds < _DAY.total_seconds(),
        headroom_percent=headroom_percent,
        replicas=forecast.replicas,
        replicas_needed=forecast.replicas_needed,
        capacity_per_replica=capacity,
        used_percent=100 * forecast.peak / forecast.capacity if forecast.peak and forecast.capacity else None,
        bottleneck=limit.bottleneck if limit else None,
        objectives=limit.objectives if limit else latency_objectives(view.row.spec.objectives),
        currency=costs.currency,
        warnings=list(base.capacity_warnings),
        history_until=forecast.history_until,
    )
    if base.is_serverless or view.row.spec.runpod:
        sizing.status = SizingStatus.SERVERLESS
        sizing.summary = "RunPod starts and stops its workers with the load, so it has no replicas to remove."
        return sizing
    sizing.status, sizing.summary = _decide(sizing, view, base, replicas)
    _add_costs(sizing, replicas, costs)
    is_measured = capacity is not None and capacity.basis is CapacityBasis.SWEEP
    if sizing.peak and not (is_measured or base.is_split) and sizing.status is not SizingStatus.TOO_SLOW:
        sizing.benchmark = sweep_command(view, base, sizing.objectives)
    sizing.warnings += _warnings(sizing, base)
    sizing.assumptions = _assumptions(sizing, base)
    return sizing


def _decide(
    sizing: RightSizing, view: EndpointView, base: BaseForecast, replicas: list[ReplicaView]
) -> tuple[SizingStatus, str]:
    """Return the status and its summary, and set the fields of `sizing` that say what to change."""
    capacity, limit, count, peak = sizing.capacity_per_replica, base.load_limit, len(replicas), sizing.peak
    if peak is None:
        return SizingStatus.CANNOT_TELL, base.forecast.run_out.summary
    if not replicas:
        return SizingStatus.CANNOT_TELL, "gpulse sees none of its replicas."
    if base.is_split:
        sizing.replicas_needed = sizing.capacity_per_replica = sizing.used_percent = sizing.bottleneck = None
        return SizingStatus.CANNOT_TELL, "Its prefill and decode run apart, and gpulse cannot size the two roles."
    if has_several_parts(replicas):
        return SizingStatus.CANNOT_TELL, "Its replicas belong to different parts, so one cannot do another's work."
    fewest = view.row.spec.min_ready
    if peak == 0 or capacity is None:
        sizing.replicas_needed = fewest
        return _without_shortage(sizing, count, fewest, fewest, "It has had almost no traffic.")
    if limit and limit.rate is None:
        sizing.setting, sizing.warnings = limit.setting, []
        sizing.replicas_needed = sizing.capacity_per_replica = sizing.used_percent = None
        missed = next(objective for objective in limit.objectives if objective.name == limit.bottleneck)
        return SizingStatus.TOO_SLOW, f"More replicas would not help: it would miss {missed} at a tenth of its load."

    for_load = replicas_for(peak, capacity, sizing.headroom_percent)
    use = f"Its peak takes {'at most ' * capacity.is_floor}{sizing.used_percent or 0:.0f}% of its capacity."
    if for_load > count and not capacity.is_floor:
        sizing.replicas_to_add, sizing.setting = max(for_load, fewest) - count, limit.setting if limit else None
        more = "at least " * _is_overloaded(base) + format_count(sizing.replicas_to_add, "more replica")
        if sizing.setting:
            return SizingStatus.TRY_SETTING, f"Try a setting before adding {more}. {use}"
        return SizingStatus.ADD_REPLICAS, f"It needs {more} to keep {sizing.headroom_percent:g}% of headroom. {use}"
    is_unchecked = not limit and capacity.run_id is None
    if for_load > count or (is_unchecked and sizing.objectives and count > fewest):
        sizing.used_percent = None if capacity.is_floor else sizing.used_percent
        return SizingStatus.CANNOT_TELL, f"A replica's limit is unknown. {base.load_limit_problem or ''}".rstrip()
    return _without_shortage(sizing, count, max(for_load, fewest), fewest, use)


def _is_overloaded(base: BaseForecast) -> bool:
    return bool(base.forecast.saturated_days or (base.load_limit and not base.load_limit.was_met))


def _without_shortage(sizing: RightSizing, count: int, needed: int, fewest: int, use: str) -> tuple[SizingStatus, str]:
    if needed > count:
        sizing.replicas_to_add = needed - count
        return SizingStatus.ADD_REPLICAS, f"It has fewer replicas than its `min_ready` of {fewest}. {use}"
    if needed < count:
        sizing.replicas_to_remove = count - needed
        sizing.redundancy = _redundancy(sizing, needed, fewest)
        return SizingStatus.REMOVE_REPLICAS, f"{count - needed} of its {count} replicas could go. {use}"
    if count == 1:
        return SizingStatus.RIGHT_SIZED, f"It has only one replica, which must stay. {use}"
    if count == fewest:
        return SizingStatus.RIGHT_SIZED, f"Its `min_ready` keeps all {count} replicas. {use}"
    if sizing.capacity_per_replica and sizing.capacity_per_replica.is_floor:
        return SizingStatus.CANNOT_TELL, f"Its {count} replicas are enough, and only a sweep can show if fewer are."
    return SizingStatus.RIGHT_SIZED, f"It needs all {count} replicas. {use}"


def _redundancy(sizing: RightSizing, left: int, fewest: int) -> str:
    capacity, peak = sizing.capacity_per_replica, sizing.peak or 0
    keep = f"Keep {left + 1} to survive the loss of one."
    if left == 1:
        return f"One replica would be left, so each restart or failure would be an outage. {keep}"
    if left == fewest:
        return f"If one of the {left} that are left failed, the endpoint would be below its `min_ready`. {keep}"
    if not capacity or peak <= (left - 1) * capacity.expected:
        return f"If one of the {left} that are left failed, the rest could still carry the peak."
    return (
        f"If one of the {left} that are left failed at the peak, the rest {'might' if capacity.is_floor else 'would'}"
        f" be overloaded. {keep}"
    )


def _add_costs(sizing: RightSizing, replicas: list[ReplicaView], costs: ReplicaCosts) -> None:
    if sizing.replicas_to_add:
        sizing.added_cost = costs.of_mean_replica(replicas, sizing.replicas_to_add)
    if sizing.replicas_to_remove:
        removable = costs.first_to_remove(replicas)[: sizing.replicas_to_remove]
        sizing.removable, sizing.saving = [replica.row.key for replica in removable], costs.freed_by(removable)
    if (count := spare_replicas(sizing)) > 0:
        sizing.spare = costs.of_mean_replica(replicas, count)


def spare_replicas(sizing: RightSizing) -> float:
    """Return the replicas, whole or not, that the peak and the headroom leave unused. An idle endpoint has none."""
    capacity = sizing.capacity_per_replica
    if not (sizing.peak and capacity and sizing.replicas and sizing.used_percent):
        return 0
    if sizing.status in (SizingStatus.TOO_SLOW, SizingStatus.SERVERLESS) or not sizing.replicas_needed:
        return 0
    if sizing.status is SizingStatus.CANNOT_TELL and sizing.replicas_needed != sizing.replicas:
        return 0
    return max(sizing.replicas * (1 - sizing.used_percent / (100 - sizing.headroom_percent)), 0)


def _warnings(sizing: RightSizing, base: BaseForecast) -> list[str]:
    capacity, history = sizing.capacity_per_replica, sizing.history
    warnings = list(base.load_limit.warnings) if base.load_limit else []
    if sizing.peak is not None and history < _NEARLY_A_WEEK:
        cycle = "time of day" if sizing.is_provisional else "day of the week"
        warnings.insert(
            0, f"The peak comes from only {describe_duration(history)} of history, and may miss the busiest {cycle}."
        )
    if sizing.replicas_to_add and _is_overloaded(base):
        warnings.append("An overloaded endpoint serves less than its users send, so check again after the change.")
    if sizing.replicas_to_remove:
        warnings += _removal_warnings(sizing, base, capacity)
    if sizing.replicas_to_add or sizing.replicas_to_remove:
        if (cost := sizing.saving or sizing.added_cost) is None:
            warnings.append("Its GPUs are unknown, and so is their cost. An agent on its nodes would report them.")
        elif cost.per_hour is None:
            warnings.append("Its GPUs have no price. Set one on the Cost page to see the amount.")
    return warnings


def _removal_warnings(sizing: RightSizing, base: BaseForecast, capacity: ReplicaCapacity | None) -> list[str]:
    warnings, growth = [], base.forecast.growth
    if capacity and base.highest_load > capacity.expected * (sizing.replicas_needed or 0):
        warnings.append(
            f"Its busiest ten minutes reached {format_amount(base.highest_load)} {sizing.unit}, which is over the"
            " known capacity of the replicas that would be left."
        )
    if growth and growth.direction == "growing":
        warnings.append(
            f"Its peak grows by {growth.expected_percent:.1f}% a week, so the replicas may be needed again."
        )
    if sizing.peak and not base.load_limit and capacity and capacity.run_id is None:
        warnings.append(f"Its latency with fewer replicas is not predicted. {base.load_limit_problem or ''}".rstrip())
    if capacity and capacity.run_id and any(objective.name == "itl" for objective in sizing.objectives):
        warnings.append("A sweep limits TPOT and not ITL, so remove one replica at a time and watch ITL.")
    if base.is_autoscaled:
        warnings.append("Its number of replicas varies. If an autoscaler sets that number, change the autoscaler.")
    if sizing.saving and sizing.saving.gpus == 0:
        warnings.append("Other engines share those replicas' GPUs, so removing them frees memory but no GPU.")
    return warnings


def _assumptions(sizing: RightSizing, base: BaseForecast) -> list[str]:
    if not (capacity := sizing.capacity_per_replica):
        return base.load_limit.assumptions if base.load_limit else []
    assumptions = [capacity.explanation, *(base.load_limit.assumptions if base.load_limit else [])]
    assumptions.append("The replicas share the load evenly, and request lengths do not change.")
    if sizing.saving or sizing.added_cost:
        assumptions.append("A month is 730 hours. A GPU saves its price only if you give it back, or reuse it.")
    return assumptions
