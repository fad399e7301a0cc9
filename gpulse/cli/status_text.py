"""Lays out the fleet's status for a terminal."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from statistics import fmean

from gpulse.cli.text import format_table, hanging_indent, printable
from gpulse.common.durations import describe_duration
from gpulse.common.sizes import GIB
from gpulse.protocol.status import EndpointStatus, FleetStatus, GpuStatus, IncidentStatus, NodeStatus

_UNKNOWN = "-"
_GPU_COLUMNS = ("MEMORY", "BUSY", "TEMP", "STATE")


def format_status(status: FleetStatus, *, each_gpu: bool = False) -> str:
    blocks: list[Iterable[str]] = [_headline(status), *(_problem(one, status.at) for one in status.problems)]
    if status.endpoints:
        header = ("ENDPOINT", "STATE", "MODEL", "GPUS", "FIRST TEXT", "RUNNING", "WAITING", "")
        blocks.append([format_table(header, map(_endpoint_row, status.endpoints))])
    if status.nodes:
        rows = [row for node in status.nodes for row in _node_rows(node, status.at, each_gpu)]
        blocks.append([format_table(("NODE", "GPU" if each_gpu else "GPUS", *_GPU_COLUMNS), rows)])
    return "\n\n".join("\n".join(block) for block in blocks)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _headline(status: FleetStatus) -> Iterator[str]:
    if status.simulated:
        yield "Demo: every node, GPU and endpoint here is simulated."
    if status.verdict == "stale" and status.evaluated_at and status.evaluated_at > status.at:
        yield "STALE: gpulse has not run its rules since its clock was set back. Run `gpulse doctor`."
    elif status.verdict == "stale" and status.evaluated_at:
        age = describe_duration(status.at - status.evaluated_at)
        yield f"STALE: gpulse last ran its rules {age} ago, so this may be out of date. Run `gpulse doctor`."
    elif status.verdict == "stale":
        yield "STALE: no server has run its rules on this database yet. Start `gpulse up`, or give --server URL."
    yield from (f"gpulse itself: {printable(trouble)}." for trouble in status.own_troubles)
    if not (status.nodes or status.endpoints or status.problems):
        yield "Nothing is watched yet. Add a node with `gpulse agent`, or endpoints with `gpulse apply`."
        return
    counts = Counter(printable(problem.severity) for problem in status.problems)
    severities = ", ".join(f"{number} {severity}" for severity, number in counts.items())
    found = f"{_count(len(status.problems), 'open incident')} ({severities})" if counts else "No open incidents"
    gpus = _count(sum(len(node.gpus) for node in status.nodes), "GPU")
    yield f"{found}. {_count(len(status.endpoints), 'endpoint')}, {gpus} on {_count(len(status.nodes), 'node')}."


def _problem(problem: IncidentStatus, now: datetime) -> Iterator[str]:
    label, notes = problem.severity.upper(), [f"open for {describe_duration(now - problem.opened_at)}"]
    if problem.impact_seconds is not None:
        length = describe_duration(timedelta(seconds=problem.impact_seconds))
        notes = [f"still happening, for {length}"]
        if problem.ended_at:
            label, notes = "OVER", [problem.severity, f"lasted {length}", "being watched"]
    notes += [f"acknowledged by {problem.acknowledged_by}"] if problem.acknowledged_by else []
    notes += ["silenced"] if problem.is_silenced else []
    subject = problem.endpoint or problem.node or "the fleet"
    yield printable(f"{label} #{problem.id} {problem.rule} on {subject} ({', '.join(notes)})")
    yield hanging_indent("What", printable(problem.summary), 6)
    if fix := printable(problem.fix):
        yield hanging_indent("Fix", fix, 6)


def _figure(value: float | None, unit: str = "") -> str:
    return _UNKNOWN if value is None else f"{value:,.0f}{unit}"


def _endpoint_row(endpoint: EndpointStatus) -> Sequence[str]:
    reason = endpoint.reason or ""
    return (
        endpoint.name,
        endpoint.state,
        endpoint.model or _UNKNOWN,
        _figure(endpoint.gpu_count or None),
        _figure(endpoint.ttft_ms, " ms"),
        _figure(endpoint.running),
        _figure(endpoint.waiting),
        reason if len(reason) <= 60 else reason[:57] + "...",
    )


def _node_rows(node: NodeStatus, now: datetime, each_gpu: bool) -> Iterator[Sequence[str]]:
    silence = f"silent for {describe_duration(now - node.last_seen)}" if node.last_seen else "no report yet"
    for gpus in [[gpu] for gpu in node.gpus] if each_gpu and node.gpus else [node.gpus]:
        if each_gpu and gpus:
            cards, faults = f"{_figure(gpus[0].index)} {gpus[0].name or gpus[0].uuid}", [gpus[0].status]
        else:
            cards = ", ".join(f"{number} x {name}" for name, number in Counter(g.name or "GPU" for g in gpus).items())
            faults = [f"{number} {word}" for word, number in Counter(g.status for g in gpus).items() if word != "ok"]
        yield node.name, cards or "none", *_readings(gpus), (", ".join(faults) or "ok") if node.live else silence


def _readings(gpus: Sequence[GpuStatus]) -> Sequence[str]:
    """Of the cards that could be read: their memory together, their mean utilization, and the hottest."""
    sizes = [(g.memory_used_bytes, g.memory_total_bytes) for g in gpus]
    known = [(used / GIB, total / GIB) for used, total in sizes if used is not None and total is not None]
    busy = [gpu.utilization_percent for gpu in gpus if gpu.utilization_percent is not None]
    heat = [gpu.temperature_celsius for gpu in gpus if gpu.temperature_celsius is not None]
    memory = f"{sum(used for used, _ in known):.1f} of {sum(total for _, total in known):.1f} GiB"
    return (
        memory if known else _UNKNOWN,
        _figure(fmean(busy) if busy else None, "%"),
        _figure(max(heat, default=None), " C"),
    )
