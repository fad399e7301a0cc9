"""Which replicas failed, and how. Ray lists no cause of death, and overwrites its one message a deployment."""

import hashlib
import re
from dataclasses import dataclass

from pydantic import BaseModel

from gpulse.clients.platforms.base import PlatformProblem
from gpulse.clients.platforms.ray_serve.masking import filtered_lines
from gpulse.clients.platforms.ray_serve.objects import ServeDeployment, ServeReplica
from gpulse.diagnosis.launch_redaction import mask_text
from gpulse.diagnosis.logs.allow_list import GAP

_ACTOR = re.compile(r"actor_id=([0-9a-f]{32})")
_TIMES = re.compile(r"failed to start (\d{1,6}) times")
_EXCEPTION = re.compile(r"[\w.]{0,200}(?:Error|Exception)(?:\(\w{1,80}\))?: ")
_HEALTH_CHECK = "HEALTH_CHECK_FAILED"
_MAX_HEADLINE_LENGTH = 200


class DeploymentState(BaseModel):
    """What the last reading showed of a deployment."""

    deploy: str = ""
    target: int = 0
    running: list[str] = []
    headline: str | None = None  # of the exception with which it was failing to start


@dataclass(frozen=True)
class ServeError:
    """An exception in a message."""

    text: str

    @classmethod
    def of(cls, message: str) -> "ServeError":
        """Without Ray's preamble, which changes when it gives up."""
        return cls(message.partition("Error:\n")[2] if "failed to start" in message[:100] else "") or cls(message)

    def __bool__(self) -> bool:
        return bool(self.text)

    @property
    def id(self) -> str:
        """Each attempt's text differs, by its actor or its replica."""
        return hashlib.sha256(mask_text(self.text).encode(errors="replace")).hexdigest()[:12]

    @property
    def headline(self) -> str:
        lines = [line for line in filtered_lines(self.text) if line != GAP]
        line = next((line for line in reversed(lines) if _EXCEPTION.match(line)), lines[-1] if lines else "")
        return line.strip()[:_MAX_HEADLINE_LENGTH].rstrip(".")

    @property
    def actor_with_cause(self) -> str | None:
        """vLLM's engine fails in a child process. Its parent only raises "See root cause above"."""
        actor = _ACTOR.search(self.text)
        return actor[1] if actor and "root cause" in self.text else None


def deploy_id(deployment: ServeDeployment, deployed_at: float) -> str:
    return f"{deployment.target_version} {deployed_at}"


def error_of(deployment: ServeDeployment) -> ServeError | None:
    is_fatal = deployment.has_failed and deployment.status_trigger != _HEALTH_CHECK
    if is_fatal or (_lacks_replicas(deployment) and "failed to start" in deployment.message[:100]):
        return ServeError.of(deployment.message)
    return None


def start_failure(deployment: ServeDeployment, deployed_at: float, seen: DeploymentState) -> str | None:
    """The exception's headline while it fails to start; empty where that is no longer to be had."""
    if (error := error_of(deployment)) is not None:
        return error.headline
    if not _lacks_replicas(deployment):
        return None
    # 30 s into the next attempt, Ray replaces the exception with a remark on the slow start.
    if seen.headline is not None and seen.deploy == deploy_id(deployment, deployed_at):
        return seen.headline
    return "" if deployment.status == "UPDATING" and failed_attempts(deployment, deployed_at) else None


def failed_attempts(deployment: ServeDeployment, deployed_at: float) -> int:
    if times := _TIMES.search(deployment.message[:100]):
        return int(times[1])
    dead = deployment.recent_dead_replicas
    return sum(deployment.is_current(one) and one.start_time_s >= deployed_at for one in dead if one.version)


def _lacks_replicas(deployment: ServeDeployment) -> bool:
    serving = sum(one.is_serving and deployment.is_current(one) for one in deployment.replicas)
    return deployment.status != "HEALTHY" and serving < deployment.target_num_replicas


def failed_health_checks(deployment: ServeDeployment, seen: DeploymentState | None) -> list[ServeReplica]:
    is_unhealthy = deployment.has_failed and deployment.status_trigger == _HEALTH_CHECK
    # Only a recovery leaves this trigger, so it shows a failure that came and went between two readings.
    has_recovered = (deployment.status, deployment.status_trigger) == ("HEALTHY", "UNSPECIFIED")
    stopping = [one for one in deployment.replicas if one.is_stopping and deployment.is_current(one)]
    dead = [one for one in deployment.recent_dead_replicas if deployment.is_current(one)]
    if seen is None:
        return (stopping or dead[-1:]) if is_unhealthy and error_of(deployment) is None else []
    if not (is_unhealthy or has_recovered):
        return []
    lost = [one for one in (*stopping, *dead) if one.replica_id in seen.running]
    return lost[max(0, seen.target - deployment.target_num_replicas) :]


def health_check_problem(deployment: ServeDeployment) -> PlatformProblem:
    timeout = deployment.deployment_config.health_check_timeout_s
    allowed = f"within {timeout:g} s" if timeout else "in time"
    return PlatformProblem(
        cause="health-check-failed",
        summary=f"a replica of {deployment.name} failed Ray's health check",
        evidence=[f"Its process died, its check raised, or it did not answer {allowed}."],
        fix=(
            "Ray replaces it. Read the end of its log in Ray's dashboard. If it was only busy, stop blocking its event"
            " loop, or raise health_check_timeout_s."
        ),
    )
