"""Sums charges into the cost report: by use (serving, idle, free and so on), endpoint, owner and period."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from math import isfinite
from typing import NamedTuple

import numpy as np

from endpoints.snapshot import EndpointView, FleetSnapshot
from endpoints.snapshot_loader import retired_since
from endpoints.spec import Timing
from gpulse.capacity.allocation.classify import IDLE_AFTER
from gpulse.capacity.allocation.types import GpuUse
from gpulse.capacity.cost.charges import NO_OWNER, Charge, ChargeBuilder
from gpulse.capacity.cost.daily_usage import usage_between
from gpulse.capacity.cost.gpu_time import sample_interval_seconds
from gpulse.capacity.cost.hourly import hourly_cost
from gpulse.capacity.cost.prices import Prices
from gpulse.capacity.cost.schemas import ClassCostLine, CostLine, CostPeriod, CostReport, EndpointCostLine
from gpulse.capacity.cost.usage import Measure, UsageKey
from gpulse.capacity.load import STEP_SECONDS, Values
from gpulse.common.durations import describe_duration

_RUNPOD_CURRENCY = "USD"
_PERIOD_SECONDS = (600, 3600, 6 * 3600, 86_400, 7 * 86_400)
_MAX_PERIODS = 93
_TOKEN_MEASURES = (Measure.PROMPT_TOKENS, Measure.OUTPUT_TOKENS)


def cost_report(snapshot: FleetSnapshot, prices: Prices, span: timedelta, until: datetime | None = None) -> CostReport:
    """Return the cost of the span that ends at `until` (default: now), widened to whole ten-minute windows."""
    until = until or snapshot.now
    start = datetime.fromtimestamp((until - span).timestamp() // STEP_SECONDS * STEP_SECONDS, UTC)
    end = min(datetime.fromtimestamp(-(-until.timestamp() // STEP_SECONDS) * STEP_SECONDS, UTC), snapshot.now)
    seconds = next(
        (period for period in _PERIOD_SECONDS if span.total_seconds() <= _MAX_PERIODS * period), _PERIOD_SECONDS[-1]
    )
    current = {view.row.pk for view in snapshot.endpoints}  # one may have retired since the snapshot was read
    retired = [EndpointView(row, Timing()) for row in retired_since(start) if row.pk not in current]
    usage, builder = usage_between(snapshot, start, end, seconds), ChargeBuilder(snapshot, prices, retired)
    watched_hours, charges, by_endpoint = 0.0, [], defaultdict[int, dict[UsageKey, Values]](dict)
    for key, amounts in usage.items():
        if key.endpoint_id is not None:
            by_endpoint[key.endpoint_id][key] = amounts
        elif key.holding.node:
            charges.append(builder.of(key.holding, amounts))
        else:
            watched_hours = amounts.sum()
    recorded, endpoints = _group_by(charges, lambda charge: charge.endpoint), []
    for view in (*snapshot.endpoints, *retired):
        name, own_usage = view.row.name, by_endpoint[view.row.pk]
        own = [
            charge
            for key, hours in own_usage.items()
            if key.measure == Measure.HOURS
            for charge in builder.of_endpoint(view, key, hours)
        ]
        currency = _RUNPOD_CURRENCY if view.row.spec.runpod else prices.currency
        charges += own if currency == prices.currency else []
        metered = _metered(view, own_usage, builder)
        endpoints.append(_endpoint_cost_line(name, [*recorded.pop(name, []), *own], prices, currency, metered))
    endpoints += [_endpoint_cost_line(name, own, prices, prices.currency, _Metered()) for name, own in recorded.items()]
    classes, every_seconds = _group_by(charges, lambda charge: charge.use), sample_interval_seconds(snapshot.now)
    return CostReport(
        start=start,
        end=end,
        currency=prices.currency,
        has_prices=bool(prices.rates),
        watched_hours=_rounded(watched_hours),
        total=_cost_line("total", charges),
        classes=[_class_cost_line(use, classes[use]) for use in GpuUse if use in classes],
        now=hourly_cost(snapshot, builder, every_seconds),
        endpoints=sorted((line for line in endpoints if line.hours), key=_most_idle_first),
        owners=sorted(
            (_cost_line(*pair) for pair in _group_by(charges, lambda charge: charge.owner).items()),
            key=_most_idle_first,
        ),
        unpriced_types=sorted({charge.gpu_type for charge in charges if charge.per_hour is None}),
        period_seconds=seconds,
        periods=_periods(classes, start, end, seconds),
        assumptions=_assumptions(prices, charges, endpoints, every_seconds),
    )


def _group_by(charges: Sequence[Charge], key: Callable[[Charge], str | None]) -> dict[str, list[Charge]]:
    groups = defaultdict(list)
    for charge in charges:
        if name := key(charge):
            groups[name].append(charge)
    return dict(groups)


def _rounded(number: float | np.floating) -> float:
    return float(f"{number:.6g}")


def _cost_line(name: str, charges: Sequence[Charge]) -> CostLine:
    priced = [charge for charge in charges if charge.per_hour is not None]
    idle = [charge for charge in charges if charge.use is GpuUse.IDLE]
    has_idle_spend = any(charge.per_hour is not None for charge in idle) if idle else bool(priced)
    return CostLine(
        name=name,
        hours=_rounded(_hours(charges)),
        idle_hours=_rounded(_hours(idle)),
        unknown_hours=_rounded(_hours([charge for charge in charges if charge.use is GpuUse.UNKNOWN])),
        unpriced_hours=_rounded(_hours([charge for charge in charges if charge.per_hour is None])),
        estimated_hours=_rounded(_hours([charge for charge in charges if charge.is_estimated])),
        spend=round(_spend(priced), 4) if priced else None,
        idle_spend=round(_spend(idle), 4) if has_idle_spend else None,
    )


def _class_cost_line(use: GpuUse, charges: Sequence[Charge]) -> ClassCostLine:
    line = _cost_line(use, charges)
    recorded = [charge for charge in charges if charge.is_recorded]
    history = [charge for charge in charges if not charge.is_recorded]

    def spend_of(part: Sequence[Charge]) -> float | None:
        is_priced = any(charge.per_hour is not None for charge in part or charges)
        return round(_spend(part), 4) if is_priced else None

    return ClassCostLine(
        **dict(line),
        recorded_hours=_rounded(_hours(recorded)),
        recorded_spend=spend_of(recorded),
        history_hours=_rounded(_hours(history)),
        history_spend=spend_of(history),
    )


def _hours(charges: Sequence[Charge]) -> float:
    return sum([charge.hours for charge in charges])


def _spend(charges: Sequence[Charge]) -> float:
    return sum([charge.hours * (charge.per_hour or 0) for charge in charges])


class _Metered(NamedTuple):
    """An endpoint's charges and tokens in the windows in which both are known."""

    charges: Sequence[Charge] = ()
    prompt_tokens: float | None = None
    output_tokens: float | None = None


def _metered(endpoint: EndpointView, usage: Mapping[UsageKey, Values], builder: ChargeBuilder) -> _Metered:
    """Return what the endpoint's cost per token is computed from.

    Windows in which some replicas had no token counts are left out, since those replicas' hours would inflate the cost.
    If there are only such windows, their tokens are returned with no charges.
    """
    for is_partial in (False, True):
        rows = [(key, amounts) for key, amounts in usage.items() if key.is_partial is is_partial]
        charges = [
            (key, charge)
            for key, hours in rows
            if key.measure == Measure.METERED_HOURS
            for charge in builder.of_endpoint(endpoint, key, hours)
        ]
        if charges:
            charged, tokens = {(key.basis, key.holding.endpoint) for key, _ in charges}, defaultdict[str, float](float)
            for key, amounts in rows:
                if key.measure in _TOKEN_MEASURES and (key.basis, key.holding.endpoint) in charged:
                    tokens[key.measure] += float(amounts.sum())
            counts = (round(tokens[measure]) if isfinite(tokens[measure]) else None for measure in _TOKEN_MEASURES)
            return _Metered([] if is_partial else [charge for _, charge in charges], *counts)
    return _Metered()


def _endpoint_cost_line(
    name: str, charges: Sequence[Charge], prices: Prices, currency: str, metered: _Metered
) -> EndpointCostLine:
    line, prompt, output = _cost_line(name, charges), metered.prompt_tokens, metered.output_tokens
    spend = _spend(metered.charges) if metered.charges and not line.unpriced_hours else None
    owners = sorted({charge.owner for charge in charges if charge.owner and charge.owner != NO_OWNER})
    return EndpointCostLine(
        **dict(line),
        owner=", ".join(owners) or None,
        currency=currency,
        is_in_total=currency == prices.currency,
        prompt_tokens=prompt,
        output_tokens=output,
        per_million_output_tokens=_per_million(spend, output),
        per_million_tokens=_per_million(spend, None if prompt is None or output is None else prompt + output),
        hours_per_million_output_tokens=_per_million(_hours(metered.charges) or None, output),
    )


def _per_million(amount: float | None, tokens: float | None) -> float | None:
    return _rounded(1e6 * amount / tokens) if tokens and amount is not None else None


def _most_idle_first(line: CostLine) -> tuple[float, float, float, str]:
    return (-(line.idle_spend or 0), -line.idle_hours, -(line.spend or 0), line.name)


def _periods(classes: Mapping[str, Sequence[Charge]], start: datetime, end: datetime, seconds: int) -> list[CostPeriod]:
    edges = np.arange(start.timestamp() // seconds * seconds, round(end.timestamp(), 3), seconds)
    periods = [CostPeriod(start=datetime.fromtimestamp(edge, UTC), hours={}, spend={}) for edge in edges]
    for use, group in classes.items():
        table = np.array([charge.hours_by_period for charge in group])
        hours, spend = table.sum(axis=0), (table * [[charge.per_hour or 0] for charge in group]).sum(axis=0)
        for number in np.flatnonzero(hours):
            periods[number].hours[use] = _rounded(hours[number])
            periods[number].spend |= {use: _rounded(spend[number])} if spend[number] else {}
    return periods


def _assumptions(
    prices: Prices, charges: Sequence[Charge], endpoints: Sequence[EndpointCostLine], every_seconds: int
) -> list[str]:
    owner = " or else ".join(f"`{name}`" for name in prices.owner_labels) or "none"
    lines = [
        f"GPU holders are sampled every {every_seconds} s. A holder is idle after it has served no tokens, or done no"
        f" other work, for {describe_duration(IDLE_AFTER)}. Time when a node was not reporting, or gpulse was not"
        " running, is left out.",
        "A GPU is billed once. A shared GPU is split by the memory that each holder has, and slices by their size.",
        f"The owner is the endpoint's label ({owner}), a program's user, or else the node's label.",
        "Today's prices and labels apply throughout. A GPU with no price counts in the hours, but not in the spend.",
        "Cost per million tokens is the endpoint's spend, idle time included, divided by its users' tokens, over the"
        " time in which both are known. gpulse's own probes are not counted.",
    ]
    if any(charge.is_estimated for charge in charges):
        lines.append(
            "Where only an endpoint's history is known, each replica that was up is assumed to have had the GPUs that"
            " a replica has now. Ten minutes with no tokens are idle. Free GPUs and other work are not counted there,"
            " so only the recorded figures of the classes can be compared."
        )
    if any(charge.gpu_type.startswith("RunPod") for charge in charges):
        lines.append("RunPod counts in worker-hours at its `price_per_hour`. Ten minutes with no job are idle.")
    if not all(line.is_in_total for line in endpoints if line.hours):
        lines.append(f"RunPod bills in {_RUNPOD_CURRENCY}, so it is listed by endpoint and left out of the totals.")
    return lines
