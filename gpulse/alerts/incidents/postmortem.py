"""Writes an incident's post-mortem in Markdown.

It uses only what the incident stores, so it works at any later time.
"""

from collections.abc import Iterator
from copy import copy
from datetime import datetime
from statistics import fmean

from gpulse.alerts.incidents.charts import CHARTS, copy_of
from gpulse.alerts.incidents.figure_labels import figure_label
from gpulse.alerts.incidents.markdown import block, bullets, cell, text
from gpulse.alerts.incidents.timeline import TimelineEntryOut, timeline_of
from gpulse.alerts.models import Incident
from gpulse.alerts.rules.base import utc_text
from gpulse.common.durations import describe_precisely
from gpulse.common.sizes import GIB
from gpulse.core.timeseries.query import HistoryLine
from gpulse.core.timeseries.store import to_ms


def postmortem(incident: Incident, now: datetime) -> str:
    timeline = timeline_of(incident)
    incident = copy(incident)
    vars(incident).update(incident.first_diagnosis)
    is_log_shown = any(entry.log_lines == incident.log_lines for entry in timeline)
    sections = {
        "Summary": text(incident.summary),
        "Impact and duration": bullets(_impact(incident, now)),
        "Cause": _cause(incident),
        "Evidence": bullets(line for line in incident.evidence if line not in incident.changes),
        "Fix": text(incident.fix) + (f"\n\n{block([incident.snippet])}" if incident.snippet else ""),
        "What changed": bullets(incident.changes) or "No change was recorded before it.",
        "Key figures": "\n\n".join(filter(None, [_before_and_during(incident, now), _figures(incident)])),
        "Timeline": "\n".join(map(_entry, timeline)),
        "Related incidents": bullets(_related(incident)),
        "Exits": _exits(timeline),
        "Log lines": block(incident.log_lines) if incident.log_lines and not is_log_shown else "",
    }
    place = incident.endpoint or incident.node
    title = text(f"Incident {incident.pk}: {incident.rule}" + (f" on {place}" if place else ""))
    return "\n\n".join([f"# {title}", *(f"## {name}\n\n{body}" for name, body in sections.items() if body)]) + "\n"


def _impact(incident: Incident, now: datetime) -> list[str]:
    acknowledged_at, resolved_at = incident.acknowledged_at, incident.resolved_at
    time_to_detect = describe_precisely(incident.opened_at - incident.began_at)
    context = {
        "Severity": incident.severity,
        "Endpoint": incident.endpoint,
        "Node": incident.node,
        "GPU": incident.gpu,
        "It took down": ", ".join(incident.took_down),
        "Impact began": utc_text(incident.began_at),
        "Impact ended": incident.ended_at and utc_text(incident.ended_at),
        "Duration": _duration(incident, now),
        "Detected": f"{utc_text(incident.opened_at)}, after {time_to_detect}",
        "Acknowledged": acknowledged_at and f"{utc_text(acknowledged_at)}, by {incident.acknowledged_by}",
        "Resolved": resolved_at and f"{utc_text(resolved_at)}. {incident.resolution}",
    }
    return [f"{name}: {value}" for name, value in context.items() if value]


def _duration(incident: Incident, now: datetime) -> str:
    between = " in all, leaving out the time between its impacts" if incident.resumed_at else ""
    lasted = describe_precisely(incident.impact_until(incident.ended_at or incident.resolved_at or now)) + between
    if incident.ended_at:
        return lasted
    if incident.happened_at and (incident.resolved_at or incident.is_event_only):
        return f"not known. Its last event was at {utc_text(incident.happened_at)}"
    if incident.resolved_at:
        return f"{lasted} until it was closed. Its end was not seen"
    return f"{lasted}, and still happening at {utc_text(now)}"


def _cause(incident: Incident) -> str:
    found = f"The rule `{incident.rule}` found the cause `{incident.cause}`."
    parent = incident.parent
    return text(f"{found} It was inhibited by incident {parent.pk}: {parent.summary}" if parent else found)


def _before_and_during(incident: Incident, now: datetime) -> str:
    history, began_ms = copy_of(incident), to_ms(incident.began_at)
    ended_ms = to_ms(incident.ended_at or incident.resolved_at or now)
    rows = [
        f"| {chart.title} | {cell(line.subject)} | {_mean(line, history.start_ms, began_ms + 1, chart.unit)} "
        f"| {_mean(line, began_ms + 1, ended_ms, chart.unit)} |"
        for chart in CHARTS
        for line in history.lines
        if line.metric == chart.metric
    ]
    return "\n".join(["| Mean | Of | Before | During |", "|---|---|--:|--:|", *rows]) if rows else ""


def _exits(timeline: list[TimelineEntryOut]) -> str:
    exits = [entry for entry in timeline if entry.kind == "exit"]
    parts = [
        [f"### Exit {number} of {len(exits)}, at {utc_text(exit.at)}", text(exit.text), bullets(exit.details)]
        + ([block(exit.log_lines)] if exit.log_lines else [])
        for number, exit in enumerate(exits, 1)
    ]
    return "\n\n".join(piece for part in parts for piece in part if piece)


def _mean(line: HistoryLine, start_ms: int, end_ms: int, unit: str) -> str:
    points = zip(line.times_ms, line.values, strict=True)
    values = [value for at_ms, value in points if value is not None and start_ms <= at_ms < end_ms]
    return f"{fmean(values) / (GIB if unit == 'GiB' else 1):,.1f} {unit}".strip() if values else "no reading"


def _figures(incident: Incident) -> str:
    known = {name: value for name, value in incident.figures.items() if value is not None}
    return bullets(f"{figure_label(name)}: {value}" for name, value in known.items())


def _entry(entry: TimelineEntryOut) -> str:
    when = f"- **{utc_text(entry.at)}**"
    if entry.kind == "note":
        quoted = [f"  > {text(line)}".rstrip() for line in entry.text.splitlines()]
        return "\n".join([f"{when} Note by {text(entry.actor)}:", *quoted])
    lead = entry.kind.capitalize() if entry.kind in ("opened", "resolved") else entry.actor
    return f"{when} {text(f'{lead}: {entry.text}' if lead else entry.text)}"


def _related(incident: Incident) -> Iterator[str]:
    if parent := incident.parent:
        yield f"Inhibited by incident {parent.pk} ({parent.rule}, {parent.state}): {parent.summary}"
    for child in incident.children.defer("charts", "log_lines").order_by("pk"):
        yield f"Inhibits incident {child.pk} ({child.rule}, {child.state}): {child.summary}"
