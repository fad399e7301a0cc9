"""Recognises a container that its own liveness or startup probe had killed."""

import math
import re
from datetime import timedelta

from gpulse.clients.platforms.base import PlatformProblem
from gpulse.clients.platforms.kubernetes.api import KubernetesApi
from gpulse.clients.platforms.kubernetes.engines import port_of
from gpulse.clients.platforms.kubernetes.exits import ContainerExit
from gpulse.clients.platforms.kubernetes.messages import filter_status_message
from gpulse.clients.platforms.kubernetes.objects import ContainerProbe, KubernetesEvent

_KILLING = re.compile(r"Container (\S+ )?failed (liveness|startup) probe")
# An engine that handles SIGTERM exits with 0, and one that is still loading may raise this and exit with 1.
_SIGNALLED, _INTERRUPTED = (0, 137, 143), "KeyboardInterrupt"
_SLACK_SECONDS = 10
_MIN_SUGGESTED_SECONDS, _PERIOD_SECONDS = 1200, 10


async def probe_kill(
    api: KubernetesApi, end: ContainerExit, lines: list[str], was_ready: bool | None
) -> PlatformProblem | None:
    container = end.container
    is_signalled = end.state.exit_code in _SIGNALLED or any(_INTERRUPTED in line for line in lines)
    if not (is_signalled or container.startup_probe or container.liveness_probe):
        return None
    events = await _events_of(api, end)
    for event in events:
        if (killing := _KILLING.search(event.message)) and (killing[1] or container.name).strip() == container.name:
            kind = killing[2]
            probe = container.startup_probe if kind == "startup" else container.liveness_probe
            failures = [one for one in events if one.message.lower().startswith(f"{kind} probe failed")]
            evidence = [f"Its events say: {filter_status_message(one.message)}" for one in (*failures[-1:], event)]
            has_loaded = kind == "liveness" and (was_ready or (was_ready is None and _outlived(end, probe)))
            return (
                _killed_while_serving(probe, evidence)
                if has_loaded
                else _killed_while_loading(end, kind, probe, evidence)
            )
    # Events expire, and are dropped when there are many, so the lack of one proves nothing.
    kind, probe = (
        ("startup", container.startup_probe) if container.startup_probe else ("liveness", container.liveness_probe)
    )
    if was_ready or not (is_signalled and probe and end.run_seconds) or _outlived(end, probe):
        return None
    if end.run_seconds < _allowed_seconds(probe) - probe.period_seconds - 1:
        return None
    inferred = "No event confirms it, but it was stopped by a signal just when that probe gives up, and not OOMKilled."
    return _killed_while_loading(end, kind, probe, [inferred])


async def _events_of(api: KubernetesApi, end: ContainerExit) -> list[KubernetesEvent]:
    """Those of the run that ended."""
    pod, latest = end.of.pod, end.at + timedelta(seconds=_SLACK_SECONDS)
    events = await api.optional_list(KubernetesEvent, "events", {"fieldSelector": f"involvedObject.name={pod.name}"})
    return [
        event
        for event in events or []
        if event.involved_object.name in ("", pod.name)
        and event.involved_object.uid in ("", pod.metadata.uid)
        and (end.state.started_at or end.at) <= (event.last_timestamp or event.event_time or end.at) <= latest
    ]


def _allowed_seconds(probe: ContainerProbe) -> int:
    return probe.initial_delay_seconds + probe.failure_threshold * probe.period_seconds


def _outlived(end: ContainerExit, probe: ContainerProbe | None) -> bool:
    """Whether it ran for longer than it could have, had that probe never passed."""
    if probe is None or end.run_seconds is None:
        return False
    grace = probe.termination_grace_period_seconds or end.of.pod.spec.termination_grace_period_seconds
    waits = probe.failure_threshold * probe.timeout_seconds
    return end.run_seconds > _allowed_seconds(probe) + probe.period_seconds + waits + grace + _SLACK_SECONDS


def _figures(probe: ContainerProbe | None) -> dict[str, float | str | None]:
    names = {"initial_delay_seconds", "period_seconds", "timeout_seconds", "failure_threshold"}
    return probe.model_dump(include=names) if probe else {}


def _killed_while_loading(
    end: ContainerExit, kind: str, probe: ContainerProbe | None, evidence: list[str]
) -> PlatformProblem:
    figures = _figures(probe) | {"ran_seconds": end.run_seconds}
    if probe:
        figures["allowed_seconds"] = _allowed_seconds(probe)
        ran = f" It ran for {end.run_seconds:.0f} s." if end.run_seconds else ""
        allows = (
            f"Its {kind} probe allows {_allowed_seconds(probe)} s: initialDelaySeconds {probe.initial_delay_seconds}, then"
            f" failureThreshold {probe.failure_threshold} times periodSeconds {probe.period_seconds}.{ran}"
        )
        evidence = [allows, *evidence]
    threshold = math.ceil(
        max(_MIN_SUGGESTED_SECONDS, 2 * _allowed_seconds(probe or ContainerProbe())) / _PERIOD_SECONDS
    )
    change = "Lengthen its startupProbe" if kind == "startup" else "Add a startupProbe, which holds liveness checks off"
    return PlatformProblem(
        cause="probe-killed-startup",
        summary=f"its {kind} probe killed it while it was still loading",
        fix=f"{change}: failureThreshold {threshold} with periodSeconds {_PERIOD_SECONDS} allows"
        f" {threshold * _PERIOD_SECONDS // 60} minutes. More memory would not help.",
        evidence=evidence,
        snippet=f"startupProbe:\n  httpGet: {_http_get_snippet(end, probe)}\n  periodSeconds: {_PERIOD_SECONDS}\n"
        f"  failureThreshold: {threshold}",
        figures=figures,
    )


def _http_get_snippet(end: ContainerExit, probe: ContainerProbe | None) -> str:
    target = probe and probe.http_get
    path = target.path if target and re.fullmatch(r"/(?!app-health)[\w/.-]{0,60}", target.path) else None
    port = port_of(target, end.container) if target and path else None
    scheme = ", scheme: HTTPS" if target and target.scheme == "HTTPS" else ""
    return f"{{path: {path or '/health'}, port: {port or (end.of.url or ':8000').rpartition(':')[2]}{scheme}}}"


def _killed_while_serving(probe: ContainerProbe | None, evidence: list[str]) -> PlatformProblem:
    return PlatformProblem(
        cause="liveness-probe-failed",
        summary="its liveness probe killed it after it had started",
        fix="If it was only busy, raise the probe's timeoutSeconds and failureThreshold. Else read its log for a hang.",
        evidence=evidence,
        figures=_figures(probe),
    )
