"""Filters that lay out latency percentiles as the cells of a table, and word objectives."""

import html

from django import template
from django.utils.safestring import mark_safe

from endpoints.latency.slo.budgets import Slo
from gpulse.common.durations import describe_ms
from gpulse.dashboard.templatetags.figures import UNKNOWN
from gpulse.protocol.latency import PERCENTS, Latency, LatencyName, PercentileName

register = template.Library()
_ESTIMATE_MARK = (
    '<span role="img" aria-label="Estimated from prefill and decode replicas:"'
    ' title="Estimated from prefill and decode replicas">≈</span>'
)


@register.filter
def percentile_cells(latency: Latency, name: LatencyName) -> str:
    """Render p50, p95 and p99 as three cells. Each cell's tooltip says how coarse its figure is."""
    return _cells(latency, name, shows_bounds=False)


@register.filter
def percentile_cells_with_bounds(latency: Latency, name: LatencyName) -> str:
    """Render p50, p95 and p99 as three cells, each with the bounds of its bucket underneath."""
    return _cells(latency, name, shows_bounds=True)


@register.filter
def p95(latency: Latency, name: LatencyName) -> str:
    return latency.describe(name, "p95") or UNKNOWN


@register.filter
def latency_ms(value: float | None) -> str:
    return describe_ms(value) if isinstance(value, int | float) else UNKNOWN


@register.filter
def latency_basis(latency: Latency, name: LatencyName) -> str:
    """Say what the percentiles were measured on."""
    basis = latency.basis_of(name)
    if not basis.count:
        return ""
    noun = "probe" if basis.source == "probes" else "sample" if name == "itl" else "request"
    return f"{basis.count:,} {noun}{'' if basis.count == 1 else 's'}"


@register.filter
def objective_text(slo: Slo) -> str:
    if slo.threshold_ms is None:
        return f"At most {round(100 - slo.target_percent, 9):g}% errors"
    return f"p{slo.target_percent:g} {slo.objective.upper()} within {slo.threshold_ms:.10g} ms"


def _cells(latency: Latency, name: LatencyName, *, shows_bounds: bool) -> str:
    basis = latency.basis_of(name)
    if not basis.count:
        text = "no requests" if basis.source == "served" and latency.requests == 0 else UNKNOWN
        return mark_safe(f'<td colspan="3" class="no-percentiles muted">{text}</td>')
    cells, mark = [], _ESTIMATE_MARK if basis.is_estimate else ""
    for percentile in PERCENTS:
        text, bucket = html.escape(latency.describe(name, percentile) or UNKNOWN), _bucket(latency, name, percentile)
        if basis.source == "probes":
            cells.append(f'<td class="number probed" title="Of gpulse\'s probes, not users\' requests">{text}†</td>')
        elif shows_bounds:
            cells.append(f'<td class="number"><b>{text}</b><small>{bucket}</small></td>')
        else:
            cells.append(f'<td class="number {percentile}" title="Its bucket: {bucket}">{mark}{text}</td>')
    return mark_safe("".join(cells))


def _bucket(latency: Latency, name: LatencyName, percentile: PercentileName) -> str:
    low, high = latency.basis_of(name).bounds_ms.get(percentile, (0, None))
    if high is None:
        return "above the last bound"
    size, unit = (1000, "s") if high > 1000 else (1, "ms")
    return f"{low / size:g}\u2013{high / size:g} {unit}" if low else f"under {high / size:g} {unit}"
