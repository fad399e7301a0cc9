"""Loads and verdicts as the pages of demand show them."""

from django import template
from django.utils.html import format_html

from gpulse.capacity.demand import wording
from gpulse.capacity.demand.answer import Basis, Status
from gpulse.capacity.what_if.answer import Verdict
from gpulse.dashboard.templatetags.figures import UNKNOWN

register = template.Library()
_LOOKS: dict[str, tuple[str, str]] = {
    Status.ALREADY: ("critical", "out of capacity"),
    Status.EXPECTED: ("warning", "running out"),
    Status.NOT_WITHIN_HORIZON: ("resolved", "enough"),
    Verdict.DOWN: ("critical", "down"),
    Verdict.BELOW_MIN_READY: ("critical", "below min_ready"),
    Verdict.OVERLOADED: ("critical", "overloaded"),
    Verdict.TIGHT: ("warning", "tight"),
    Verdict.FINE: ("resolved", "fine"),
}
_BASES = {Basis.SWEEP: "from a sweep", Basis.SATURATION: "from saturation", Basis.AT_LEAST: "no limit seen"}


@register.filter
def amount(value: object) -> str:
    return wording.amount(value) if isinstance(value, int | float) else UNKNOWN


@register.filter
def verdict_badge(verdict: Status | Verdict) -> str:
    return format_html('<span class="badge {}">{}</span>', *_LOOKS.get(verdict, ("", verdict.replace("-", " "))))


@register.filter
def basis(value: Basis | None) -> str:
    return _BASES.get(value, "") if value else ""


@register.filter
def gauge(load: float | None, capacity: float | None) -> str:
    """The track is the capacity."""
    if load is None or not capacity:
        return ""
    share = load / capacity
    bar = '<svg class="gauge {}" aria-hidden="true"><rect width="{}%" height="100%"/></svg> {}'
    return format_html(bar, "over" if share >= 1 else "", round(100 * min(share, 1)), f"{share:.0%}")
