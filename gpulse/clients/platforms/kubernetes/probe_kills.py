"""Detects a container that the kubelet killed because its liveness or startup probe failed."""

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
# Exit statuses after the kubelet kills a container. An engine that handles SIGTERM exits with 0. An engine that is
# still loading may instead raise KeyboardInterrupt and exit with 1.
_SIGNALLED = (0, 137, 143)
_INTERRUPTED = "KeyboardInterrupt"
_SLACK_SECONDS = 10
_MIN_SUGGESTED_SECONDS = 1200
_PERIOD_SECONDS = 10


async def probe_kill(
    api: KubernetesApi, container_exit: ContainerExit, lines: list[str], was_ready: bool | None
) -> PlatformProblem | None:
    """Return the problem if a probe caused this exit, according to the pod's events or else the exit's timing."""
    container = container_exit.container
    is_signalled = container_exit.state.exit_code in _SIGNALLED or any(_INTERRUPTED in line for line in lines)
    if not (is_signalled or container.startup_probe or container.liveness_probe):
        return None
    events = await _events_of(api, container_exit)
    for event in events:
        if (killing := _KILLING.search(event.message)) and (killing[1] or container.name).strip() == container.name:
            kind = killing[2]
            probe = container.startup_probe if kind == "startup" else container.liveness_probe
            failures = [quoted for quoted in events if quoted.message.lower().startswith(f"{kind} probe failed")]
            evidence = [
                f"Its events say: {filter_status_message(quoted.message)}" for quoted in (*failures[-1:], event)
            ]
            has_loaded = kind == "liveness" and (was_ready or (was_ready is None and _outlived(container_exit, probe)))
            return (
                _killed_while_serving(probe, evidence)
                if has_loaded
                else _killed_while_loading(container_exit, kind, probe, evidence)
            )
    # Events expire, and are dropped when there are many, so a missing event does not rule out a probe kill.
    kind, probe = (
        ("startup", container.startup_probe) if container.startup_probe else ("liveness", container.liveness_probe)
    )
    if was_ready or not (is_signalled and probe and container_exit.run_seconds) or _outlived(container_exit, probe):
        return None
    if container_exit.run_seconds < _allowed_seconds(probe) - probe.period_seconds - 1:
        return None
    inferred = "No event confirms it, but it was stopped by a signal just when that probe gives up, and not OOMKilled."
    return _killed_while_loading(container_exit, kind, probe, [inferred])


async def _events_of(api: KubernetesApi, container_exit: ContainerExit) -> list[KubernetesEvent]:
    """Return the pod's events from the run of the container that exited."""
    pod, latest = container_exit.engine_pod.pod, container_exit.at + timedelta(seconds=_SLACK_SECONDS)
    events = await api.optional_list(KubernetesEvent, "events", {"fieldSelector": f"involvedObject.name={pod.name}"})
    return [
        event
        for event in events or []
        if event.involved_object.name in ("", pod.name)
        and event.involved_object.uid in ("", pod.metadata.uid)
        and (container_exit.state.started_at or container_exit.at)
        <= (event.last_timestamp or event.event_time or container_exit.at)
        <= latest
    ]


def _allowed_seconds(probe: ContainerProbe) -> int:
    return probe.initial_delay_seconds + probe.failure_threshold * probe.period_seconds


def _outlived(container_exit: ContainerExit, probe: ContainerProbe | None) -> bool:
    """Return whether the probe must have passed, because the container ran longer than a failing probe allows."""
    if probe is None or container_exit.run_seconds is None:
        return False
    grace = (
        probe.termination_grace_period_seconds or container_exit.engine_pod.pod.spec.termination_grace_period_seconds
    )
    waits = probe.failure_threshold * probe.timeout_seconds
    return container_exit.run_seconds > _allowed_seconds(probe) + probe.period_seconds + waits + grace + _SLACK_SECONDS


def _figures(probe: ContainerProbe | None) -> dict[str, float | str | None]:
    names = {"initial_delay_seconds", "period_seconds", "timeout_seconds", "failure_threshold"}
    return probe.model_dump(include=names) if probe else {}


def _killed_while_loading(
    container_exit: ContainerExit, kind: str, probe: ContainerProbe | None, evidence: list[str]
) -> PlatformProblem:
    figures = _figures(probe) | {"ran_seconds": container_exit.run_seconds}
    if probe:
        figures["allowed_seconds"] = _allowed_seconds(probe)
        ran = f" It ran for {container_exit.run_seconds:.0f} s." if container_exit.run_seconds else ""
        allows = (
            f"Its {kind} probe allows {_allowed_seconds(probe)} s: initialDelaySeconds {probe.initial_delay_seconds},"
            f" then failureThreshold {probe.failure_threshold} times periodSeconds {probe.period_seconds}.{ran}"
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
        snippet=f"startupProbe:\n  httpGet: {_http_get_snippet(container_exit, probe)}\n"
        f"  periodSeconds: {_PERIOD_SECONDS}\n  failureThreshold: {threshold}",
        figures=figures,
    )


def _http_get_snippet(container_exit: ContainerExit, probe: ContainerProbe | None) -> str:
    target = probe and probe.http_get
    path = target.path if target and re.fullmatch(r"/(?!app-health)[\w/.-]{0,60}", target.path) else None
    port = port_of(target, container_exit.container) if target and path else None
    scheme = ", scheme: HTTPS" if target and target.scheme == "HTTPS" else ""
    engine_port = (container_exit.engine_pod.url or ":8000").rpartition(":")[2]
    return f"{{path: {path or '/health'}, port: {port or engine_port}{scheme}}}"


def _killed_while_serving(probe: ContainerProbe | None, evidence: list[str]) -> PlatformProblem:
    return PlatformProblem(
        cause="liveness-probe-failed",
        summary="its liveness probe killed it after it had started",
        fix="If it was only busy, raise the probe's timeoutSeconds and failureThreshold. Else read its log for a hang.",
        evidence=evidence,
        figures=_figures(probe),
    )
