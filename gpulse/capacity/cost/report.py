"""Sums charges into the cost report: by use (serving, idle, free and so on), endpoint, owner and period."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta

import numpy as np
from numpy.typing import NDArray

from endpoints.snapshot import FleetSnapshot
from gpulse.capacity.allocation.classify import IDLE_AFTER
from gpulse.capacity.allocation.types import GpuUse
from gpulse.capacity.cost.charges import NO_OWNER, Charge, ChargeBuilder, Hours
from gpulse.capacity.cost.gpu_time import MAX_GAP_SECONDS, Holding, read_holdings, sample_interval_seconds
from gpulse.capacity.cost.prices import Prices
from gpulse.capacity.cost.schemas import CostLine, CostPeriod, CostReport, EndpointCostLine
from gpulse.capacity.load import STEP_SECONDS, LoadHistory, Values, iter_loads
from gpulse.common.durations import describe_duration

_RUNPOD_CURRENCY = "USD"
_PERIOD_SECONDS = (600, 3600, 6 * 3600, 86_400, 7 * 86_400)
_MAX_PERIODS = 93


def cost_report(snapshot: FleetSnapshot, prices: Prices, span: timedelta, until: datetime | None = None) -> CostReport:
    """Return the cost of the span that ends at `until` (default: now), widened to whole ten-minute windows."""
    until = until or snapshot.now
    start = datetime.fromtimestamp((until - span).timestamp() // STEP_SECONDS * STEP_SECONDS, UTC)
    end = min(datetime.fromtimestamp(-(-until.timestamp() // STEP_SECONDS) * STEP_SECONDS, UTC), snapshot.now)
    starts = np.arange(start.timestamp(), round(end.timestamp(), 3), STEP_SECONDS)
    window_hours = np.minimum(end.timestamp() - starts, STEP_SECONDS) / 3600
    holdings, builder, zeros = read_holdings(start, end), ChargeBuilder(snapshot, prices), np.zeros(len(starts))
    watched = holdings.get(Holding(), zeros)
    charges = [builder.of(holding, hours) for holding, hours in holdings.items() if holding.node]
    recorded, views = (
        _group_by(charges, lambda charge: charge.endpoint),
        {view.row.pk: view for view in snapshot.endpoints},
    )
    endpoints = []
    clock: Hours
    for row, load in iter_loads([view.row for view in snapshot.endpoints], start, end):
        if row.spec.runpod:
            clock = np.where(watched > 0, watched, window_hours)
            own = list(builder.of_workers(views[row.pk], load, clock))
        else:
            # Estimate the windows with no sample, except a newest window so short that its first sample may still come.
            unrecorded = np.where((watched == 0) & (window_hours * 3600 > MAX_GAP_SECONDS), window_hours, 0)
            own = list(builder.estimated(views[row.pk], load, unrecorded))
            clock = holdings.get(Holding(endpoint=row.name), zeros) + unrecorded
        currency = _RUNPOD_CURRENCY if row.spec.runpod else prices.currency
        charges += own if currency == prices.currency else []
        endpoints.append(
            _endpoint_cost_line(row.name, [*recorded.pop(row.name, []), *own], prices, currency, (load, clock))
        )
    endpoints += [_endpoint_cost_line(name, own, prices, prices.currency) for name, own in recorded.items()]
    classes = _group_by(charges, lambda charge: charge.use)
    seconds = next(
        (period for period in _PERIOD_SECONDS if span.total_seconds() <= _MAX_PERIODS * period), _PERIOD_SECONDS[-1]
    )
    return CostReport(
        start=start,
        end=end,
        currency=prices.currency,
        has_prices=bool(prices.rates),
        watched_hours=_rounded(watched.sum()),
        total=_cost_line("total", charges),
        classes=[_cost_line(use, classes[use]) for use in GpuUse if use in classes],
        endpoints=sorted((line for line in endpoints if line.hours), key=_most_idle_first),
        owners=sorted(
            (_cost_line(*pair) for pair in _group_by(charges, lambda charge: charge.owner).items()),
            key=_most_idle_first,
        ),
        unpriced_types=sorted(
            {charge.gpu_type for charge in charges if charge.per_hour is None and charge.hours.any()}
        ),
        period_seconds=seconds,
        periods=_periods(charges, starts, seconds),
        assumptions=_assumptions(prices, charges, endpoints, sample_interval_seconds(snapshot.now)),
    )


def _group_by(charges: Sequence[Charge], key: Callable[[Charge], str | None]) -> dict[str, list[Charge]]:
    groups = defaultdict(list)
    for charge in charges:
        if (name := key(charge)) and charge.hours.any():
            groups[name].append(charge)
    return dict(groups)


def _rounded(number: float | np.floating) -> float:
    return float(f"{number:.6g}")


def _cost_line(name: str, charges: Sequence[Charge]) -> CostLine:
    sums = [(charge, float(charge.hours.sum())) for charge in charges]
    priced = [(charge.use, hours * charge.per_hour) for charge, hours in sums if charge.per_hour is not None and hours]
    idle_hours = sum(hours for charge, hours in sums if charge.use is GpuUse.IDLE)
    idle_priced = [money for use, money in priced if use is GpuUse.IDLE]
    return CostLine(
        name=name,
        hours=_rounded(sum(hours for _, hours in sums)),
        idle_hours=_rounded(idle_hours),
        unknown_hours=_rounded(sum(hours for charge, hours in sums if charge.use is GpuUse.UNKNOWN)),
        unpriced_hours=_rounded(sum(hours for charge, hours in sums if charge.per_hour is None)),
        estimated_hours=_rounded(sum(hours for charge, hours in sums if charge.is_estimated)),
        spend=round(sum(money for _, money in priced), 4) if priced else None,
        idle_spend=round(sum(idle_priced), 4) if idle_priced or (priced and not idle_hours) else None,
    )


def _endpoint_cost_line(
    name: str, charges: Sequence[Charge], prices: Prices, currency: str, served: tuple[LoadHistory, Hours] | None = None
) -> EndpointCostLine:
    """Return an endpoint's cost line. Cost per token uses only the windows in which both hours and tokens are known."""
    line, prompt, output, hours, spend = _cost_line(name, charges), None, None, 0.0, None
    if served and line.hours:
        load, clock = served
        is_known = np.isfinite(load.output_tokens_per_second) & (sum(charge.hours for charge in charges) > 0)
        prompt, output = (
            _tokens(rate, clock, is_known) for rate in (load.prompt_tokens_per_second, load.output_tokens_per_second)
        )
        parts = [(float(charge.hours[is_known].sum()), charge.per_hour) for charge in charges]
        # Give no cost per token if some replicas have no token counts, since their hours would inflate it.
        hours = 0 if load.unmetered_replicas else sum(part for part, _ in parts)
        spend = sum(part * (price or 0) for part, price in parts) if hours and not line.unpriced_hours else None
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
        hours_per_million_output_tokens=_per_million(hours or None, output),
    )


def _tokens(per_second: Values, clock_hours: Hours, is_known: NDArray[np.bool_]) -> float | None:
    total = float((per_second * clock_hours)[is_known].sum()) * 3600
    return round(total) if is_known.any() and np.isfinite(total) else None


def _per_million(amount: float | None, tokens: float | None) -> float | None:
    return _rounded(1e6 * amount / tokens) if tokens and amount is not None else None


def _most_idle_first(line: CostLine) -> tuple[float, float, float, str]:
    return (-(line.idle_spend or 0), -line.idle_hours, -(line.spend or 0), line.name)


def _periods(charges: Sequence[Charge], starts: Values, seconds: int) -> list[CostPeriod]:
    edges, numbers = np.unique(starts // seconds * seconds, return_inverse=True)
    periods = [CostPeriod(start=datetime.fromtimestamp(edge, UTC), hours={}, spend={}) for edge in edges]
    for use, group in _group_by(charges, lambda charge: charge.use).items():
        hours = np.bincount(numbers, sum(charge.hours for charge in group))
        spend = np.bincount(numbers, sum(charge.hours * (charge.per_hour or 0) for charge in group))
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
        "A GPU is billed once. A shared GPU is split by the memory that each holder has, and MIG slices by their size.",
        f"The owner is the endpoint's label ({owner}), a program's user, or else the node's label.",
        "Today's prices and labels apply throughout. A GPU with no price counts in the hours, but not in the spend.",
        "Cost per million tokens is the endpoint's spend, idle time included, divided by its users' tokens, over the"
        " time in which both are known. gpulse's own probes are not counted.",
    ]
    if any(charge.is_estimated for charge in charges):
        lines.append(
            "Where only an endpoint's history is known, each replica that was up is assumed to have had the GPUs that"
            " a replica has now. Ten minutes with no tokens are idle. Free GPUs and other work are not counted there."
        )
    if any(charge.gpu_type.startswith("RunPod") and charge.hours.any() for charge in charges):
        lines.append("RunPod counts in worker-hours at its `price_per_hour`. Ten minutes with no job are idle.")
    if not all(line.is_in_total for line in endpoints if line.hours):
        lines.append(f"RunPod bills in {_RUNPOD_CURRENCY}, so it is listed by endpoint and left out of the totals.")
    return lines
