"""Probe strips, a node's cards taken together, and the heads of columns that sort."""

from collections import Counter
from collections.abc import Sequence

from django import template
from django.utils.html import format_html, format_html_join

from endpoints.observations.observation import ProbeResult
from fleet.models import Node
from gpulse.clients.generation_probe import ProbeOutcome
from gpulse.clients.output_checks import OutputFlaw
from gpulse.dashboard.health import NodeHealth
from gpulse.dashboard.templatetags.figures import UNKNOWN, figure

register = template.Library()
_FAILURES = {
    ProbeOutcome.UNANSWERED: "no text came in time",
    ProbeOutcome.REFUSED: "our request was refused",
    ProbeOutcome.FAILED: "it failed",
    ProbeOutcome.UNREACHABLE: "it could not be reached",
}
_FLAWS = {OutputFlaw.WRONG_ANSWER: "a wrong answer", OutputFlaw.DEGENERATE: "degenerate output"}


@register.filter
def failure(probe: ProbeResult) -> str:
    """Empty for a sound answer."""
    result = probe.result
    if result.flaw:
        return f'{_FLAWS[result.flaw]}: "{result.excerpt}"'
    return ": ".join(filter(None, (_FAILURES[result.outcome], result.detail))) if result.outcome in _FAILURES else ""


@register.filter
def failed(probes: Sequence[ProbeResult]) -> list[ProbeResult]:
    return [probe for probe in reversed(probes) if failure(probe)]


@register.filter
def strip(probes: Sequence[ProbeResult]) -> str:
    if not probes:
        return format_html('<span class="strip muted" title="No request for tokens has been sent">{}</span>', UNKNOWN)
    wrong = failed(probes)
    summary = f"{len(probes) - len(wrong)} of the last {len(probes)} probes passed"
    summary += f". Latest not to: {_describe_probe(wrong[0])}" if wrong else ""
    marks = (
        ("flawed" if probe.result.flaw else probe.result.outcome.value, _describe_probe(probe)) for probe in probes
    )
    drawn = format_html_join("", '<i class="{}" title="{}"></i>', marks)
    return format_html('<span class="strip" role="img" aria-label="{}">{}</span>', summary, drawn)


def _describe_probe(probe: ProbeResult) -> str:
    ttft_ms = probe.result.ttft_ms
    answered = "answered" if ttft_ms is None else f"answered in {figure(ttft_ms, ' ms')}"
    return f"{probe.at:%d %b %H:%M:%S} UTC: {failure(probe) or answered}"


@register.filter
def card_models(node: Node) -> list[tuple[str, int]]:
    return list(Counter(gpu.name.removeprefix("NVIDIA ") or "unknown" for gpu in node.known_gpus).items())


@register.filter
def over_cards(node: NodeHealth, name: str) -> float | None:
    return node.figure(name)


@register.simple_tag(takes_context=True)
def column(context: template.Context, title: str, key: str, first: str = "asc", style: str = "") -> str:
    """A link that sorts by it, the other way round if the list already is. The overview's lead to the full list."""
    wanted, query = context["wanted"], context["query"].copy()
    order = getattr(wanted, "order", None) if getattr(wanted, "sort", None) == key else None
    query["sort"], query["order"] = key, {"asc": "desc", "desc": "asc", None: first}[order]
    query.pop("colour", None)
    sorted_as = format_html(' aria-sort="{}ending"', order) if order else ""
    address = f"{context.get('sorts_at', '')}?{query.urlencode()}"
    return format_html('<th scope="col" class="{}"{}><a href="{}">{}</a></th>', style, sorted_as, address, title)
