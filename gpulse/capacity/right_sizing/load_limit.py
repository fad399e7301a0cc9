"""Finds the highest load at which a replica meets its objectives, from the model of its latency."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from endpoints.latency.explain import advice
from endpoints.latency.explain.inputs import Comparison
from endpoints.latency.explain.signals import CONCURRENCY_FLAG, has_room_to_raise
from endpoints.latency.slo.objectives import LATENCIES, LatencyName, Objective, objectives_of
from endpoints.spec import Objectives
from gpulse.capacity.forecast.usage import EndpointUsage
from gpulse.capacity.right_sizing.observed_replica import NoLoadLimit, ObservedReplica
from gpulse.capacity.right_sizing.prediction import Prediction
from gpulse.capacity.right_sizing.schemas import Bottleneck, LatencyObjective, LoadLimit
from gpulse.diagnosis.engine_flags import engine_flag_name

MIN_ASSUMED_MS: dict[LatencyName, float] = {"ttft": 1000, "itl": 50}
_ASSUMED_SLOWDOWN = 2  # the assumed objective, over today's latency
_EVEN_SHARE = 0.9  # of the mean replica's load
# Up to this multiple the likely limit is used, since a cautious one would ask for replicas that are not needed.
_SHORTAGE_FACTOR = 1.3


class SpanLoad(NamedTuple):
    """The requests per second of an endpoint's mean replica, in a span.

    A limit is a multiple of the span's whole traffic, bursts included. It is stated as that multiple of `peak`, so that
    it can be compared with the forecast's peak.
    """

    mean: float
    peak: float

    @classmethod
    def of(cls, usage: EndpointUsage, windows: slice) -> "SpanLoad":
        rates = usage.per_replica[windows]
        peak = (usage.peak or 0) / usage.replicas_up[windows].mean()
        return cls(float(rates.mean()), float(np.clip(peak, rates.mean(), rates.max())))


def latency_objectives(settings: Objectives | None) -> list[LatencyObjective]:
    return [
        LatencyObjective(
            name=name, percentile=objective.target_percent, threshold_ms=1000 * objective.threshold_seconds
        )
        for objective in objectives_of(settings)
        if (name := objective.latency)
    ]


def find_load_limit(traffic: Comparison, settings: Objectives | None, span_load: SpanLoad) -> LoadLimit:
    """Return the limit of like replicas, from the steps of their traffic in `during`. Raises NoLoadLimit."""
    replica = ObservedReplica(traffic)
    objectives = _objectives(replica, settings)
    was_met = all(
        not _objective(objective).estimated_count(replica.served).is_over(1 - objective.percentile / 100)
        and (objective.observed_ms or 0) <= objective.threshold_ms
        for objective in objectives
    )
    cautious, likely = (Prediction(replica, objectives, is_cautious) for is_cautious in (True, False))
    bottleneck: Bottleneck | None = None if was_met else likely.missed_at_any_load()
    factor = optimistic = None
    if not bottleneck:
        factor, bottleneck = (cautious if was_met else likely).limit(was_met)
        optimistic = likely.limit(was_met)[0] if bottleneck and was_met else factor
        factor = max(factor, min(optimistic, _SHORTAGE_FACTOR))
    # These replicas may get less than their share, and then show nothing about a replica that gets all of it.
    rate = span_load.peak * min(replica.profile.rate / (_EVEN_SHARE * span_load.mean), 1)
    return LoadLimit(
        rate=factor and factor * rate,
        optimistic_rate=factor and max(optimistic or 0, factor) * rate,
        bottleneck=bottleneck,
        seen_rate=rate,
        was_met=was_met,
        objectives=objectives,
        setting=_setting(replica, bottleneck, is_too_slow=factor is None),
        warnings=_warnings(replica, objectives, factor),
        assumptions=[replica.model.describe()],
    )


def _objective(objective: LatencyObjective) -> Objective:
    return Objective(objective.name, objective.percentile, objective.threshold_ms / 1000)


def _objectives(replica: ObservedReplica, settings: Objectives | None) -> list[LatencyObjective]:
    """Return the endpoint's latency objectives with the latency that was seen, or else assumed ones."""
    if objectives := latency_objectives(settings):
        for objective in objectives:
            if not replica.served.distribution(objective.name).count:
                raise NoLoadLimit(f"Its engine publishes no {objective.name.upper()}.")
            objective.observed_ms = replica.percentile_ms(objective.name, objective.percentile)
        return objectives
    percent = (settings or Objectives()).percentile
    published = (name for name in LATENCIES if replica.served.distribution(name).count)
    return [
        LatencyObjective(
            name=name,
            percentile=percent,
            threshold_ms=max(float(f"{_ASSUMED_SLOWDOWN * observed_ms:.2g}"), MIN_ASSUMED_MS[name]),
            observed_ms=observed_ms,
            is_assumed=True,
        )
        for name, observed_ms in ((name, replica.percentile_ms(name, percent)) for name in published)
    ]


def _setting(replica: ObservedReplica, bottleneck: Bottleneck | None, is_too_slow: bool) -> str | None:
    if is_too_slow:
        return advice.spell(advice.FASTER_REPLICA, replica.traffic)
    if bottleneck == "kv-cache":
        return advice.spell(advice.LARGER_KV_CACHE, replica.traffic)
    if bottleneck != "max-num-seqs" or not (running := replica.max_running):
        return None
    kv_usage, launch = running * replica.kv_per_request or None, replica.traffic.replicas[0].launch
    flag_value = launch.count(CONCURRENCY_FLAG) if launch else None
    if not has_room_to_raise(running, flag_value, kv_usage):
        return None
    value = advice.suggested_limit(flag_value or running, kv_usage)
    return advice.spell(advice.raise_limit(value), replica.traffic)


def _warnings(replica: ObservedReplica, objectives: Sequence[LatencyObjective], factor: float | None) -> list[str]:
    warnings = []
    if objectives[0].is_assumed:
        assumed = " and ".join(map(str, objectives))
        warnings.append(f"It has no latency objective, so gpulse assumes {assumed}. Set `objectives` to choose.")
    launch = replica.traffic.replicas[0].launch
    if factor and factor > 1 and replica.max_running is None and (not launch or launch.has_unknown_arguments):
        flag = engine_flag_name(CONCURRENCY_FLAG, replica.traffic.engine) or CONCURRENCY_FLAG
        running = math.ceil(factor * max(replica.figures.peak_running or 0, replica.model.typical.concurrency))
        warnings.append(f"Its flags are unknown. Check that `--{flag}` allows at least {running} requests at once.")
    warnings += [
        f"Its engine gives only the mean {objective.name.upper()}, so the percentile is taken to be twice that."
        for objective in objectives
        if not replica.served.distribution(objective.name).has_buckets
    ]
    return warnings
