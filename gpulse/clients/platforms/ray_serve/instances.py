"""Converts one deployment's replicas into instances, and their failures into terminations."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from gpulse.clients.platforms.base import Instance, InstanceMember, InstancePhase, PlatformProblem, Termination
from gpulse.clients.platforms.ray_serve import failures
from gpulse.clients.platforms.ray_serve.failures import DeploymentState
from gpulse.clients.platforms.ray_serve.masking import filtered_lines, message_evidence
from gpulse.clients.platforms.ray_serve.objects import ServeDeployment, ServeReplica
from gpulse.clients.platforms.ray_serve.waiting import why_starting

_TRANSIENT_STATES = {
    "UPDATING": "it is being reconfigured",
    "RECOVERING": "Serve's controller has restarted, and is finding it",
}


@dataclass(frozen=True)
class ReplicaExit:
    termination: Termination
    actor_id: str | None = None  # the actor whose log may show the cause


@dataclass(frozen=True)
class ApplicationPoll:
    """The clocks and the previous instances for one poll of an application."""

    now: datetime
    ray_now: float
    deployed_at: float
    before: Mapping[str, Instance] | None  # None at the first poll

    def local_time(self, ray_time: float) -> datetime:
        """Convert a time on Ray's clock to gpulse's clock, since the two may differ."""
        return self.now - timedelta(seconds=min(max(0, self.ray_now - ray_time), 1e9)) if ray_time else self.now

    def failure_time(self, not_before: float) -> datetime:
        """Estimate when a failure happened. Ray reports when a replica started, but not when it exited."""
        return self.local_time(not_before) if self.before is None else self.now


@dataclass(frozen=True)
class DeploymentPoll:
    """One deployment at one poll."""

    deployment: ServeDeployment
    launch: str | None
    previous: DeploymentState | None
    poll: ApplicationPoll

    @cached_property
    def _start_failure(self) -> str | None:
        return failures.start_failure(self.deployment, self.poll.deployed_at, self.previous or DeploymentState())

    @cached_property
    def _unhealthy(self) -> list[ServeReplica]:
        return failures.failed_health_checks(self.deployment, self.previous)

    def next_state(self) -> DeploymentState:
        return DeploymentState(
            deploy=failures.deploy_id(self.deployment, self.poll.deployed_at),
            target=self.deployment.target_num_replicas,
            running=[replica.replica_id for replica in self.deployment.replicas if replica.state == "RUNNING"],
            headline=self._start_failure,
        )

    def instances(self) -> list[Instance]:
        deployment = self.deployment
        if self._start_failure is not None:
            attempts = [
                replica
                for replica in deployment.replicas
                if replica.state == "STARTING" and deployment.is_current(replica)
            ]
            others = [self._instance(replica) for replica in deployment.replicas if replica not in attempts]
            return [*others, self._failing(attempts)]
        found = [self._instance(replica) for replica in deployment.replicas]
        if deployment.has_failed and all(
            instance.phase in (InstancePhase.READY, InstancePhase.DRAINING) for instance in found
        ):
            evidence = [message_evidence(deployment)]
            problem = failures.health_check_problem(deployment).model_copy(update={"evidence": evidence})
            found.append(self._placeholder(InstancePhase.FAILED, problem.summary, problem))
        elif deployment.target_num_replicas and all(instance.phase is InstancePhase.DRAINING for instance in found):
            found.append(self._placeholder(InstancePhase.STARTING, "Ray has not made its replica yet"))
        return found

    def exits(self) -> list[ReplicaExit]:
        deployment, found = self.deployment, []
        for replica in self._unhealthy:
            key = self._key(replica)
            termination = Termination(
                id=key,
                instance=key,
                at=self.poll.now,
                how=f"the replica {key} had failed its health check, and Ray stopped it",
                was_ready=True,
                otherwise=failures.health_check_problem(deployment),
            )
            found.append(ReplicaExit(termination, replica.actor_id))
        if error := failures.error_of(deployment):
            started_at = max((dead.start_time_s for dead in deployment.recent_dead_replicas), default=0)
            termination = Termination(
                id=f"{deployment.name} {deployment.target_version} {error.id}",
                instance=deployment.name,
                at=self.poll.failure_time(max(started_at, self.poll.deployed_at)),
                how=f"a replica of {deployment.name} failed to start",
                was_ready=False,
                log_lines=filtered_lines(error.text),
            )
            found.append(ReplicaExit(termination, error.actor_with_cause))
        return found

    def _key(self, replica: ServeReplica) -> str:
        return f"{self.deployment.name}#{replica.replica_id}"

    def _member(self, replica: ServeReplica) -> InstanceMember:
        return InstanceMember(name=replica.replica_id, node_address=replica.node_ip, pid=replica.pid)

    def _instance(self, replica: ServeReplica) -> Instance:
        key = self._key(replica)
        before = (self.poll.before or {}).get(key)
        phase, reason, problem = self._phase(replica, before)
        created_at = (before.created_at if before else None) or self.poll.local_time(replica.start_time_s)
        since = created_at if replica.state == "STARTING" else None
        if before:
            since = before.since if before.phase is phase else None
        # Ray shows only the newest config, so a running replica keeps the launch that it was first seen with.
        launch = (before.launch if before else None) or (self.launch if self.deployment.is_current(replica) else None)
        return Instance(
            key=key,
            part=self.deployment.name,
            phase=phase,
            since=since,
            reason=reason,
            trouble=problem,
            members=[self._member(replica)] if replica.pid else [],
            revision=replica.version,
            created_at=created_at,
            launch=launch,
        )

    def _phase(
        self, replica: ServeReplica, before: Instance | None
    ) -> tuple[InstancePhase, str, PlatformProblem | None]:
        deployment = self.deployment
        if replica.is_serving:
            return InstancePhase.READY, "", None
        if replica in self._unhealthy or (replica.is_stopping and before and before.phase is InstancePhase.FAILED):
            return InstancePhase.FAILED, "it failed its health check", failures.health_check_problem(deployment)
        if replica.is_stopping:
            return InstancePhase.DRAINING, "Ray is stopping it", None
        if replica.state in _TRANSIENT_STATES:
            return InstancePhase.STARTING, _TRANSIENT_STATES[replica.state], None
        # A deployment has one status message, which may now be about another replica. So a replica that was blocked,
        # and still has no process, stays blocked.
        is_unplaced = replica.pid is None and "to be scheduled" not in deployment.message
        if is_unplaced and before and before.phase is InstancePhase.BLOCKED:
            return before.phase, before.reason, before.trouble
        phase, reason, problem = why_starting(deployment, replica)
        if deployment.has_failed:
            reason += ", in place of one that failed its health check"
        # A stopping replica still holds its GPU but will soon free it, so its replacement is starting, not blocked.
        is_waiting_for_gpu = any(other.is_stopping for other in deployment.replicas)
        return InstancePhase.STARTING if is_waiting_for_gpu else phase, reason, problem

    def _placeholder(self, phase: InstancePhase, reason: str, problem: PlatformProblem | None = None) -> Instance:
        """Return a stand-in instance that carries the deployment's phase when no real replica shows that phase."""
        name = self.deployment.name
        return Instance(key=name, part=name, phase=phase, reason=reason, trouble=problem, launch=self.launch)

    def _failing(self, attempts: list[ServeReplica]) -> Instance:
        """Return one crash-looping instance that stands for all of the deployment's attempts to start.

        Ray creates a new replica for each attempt, and lists no replica once it has given up.
        """
        deployment = self.deployment
        outlook = "Ray has given up" if deployment.status == "DEPLOY_FAILED" and not attempts else "Ray tries again"
        reason = f"it fails to start, and {outlook}" + f": {self._start_failure}" * bool(self._start_failure)
        placed = [self._member(replica) for replica in attempts if replica.pid]
        last = [
            InstanceMember(name=replica.replica_id, node_address=replica.node_ip)
            for replica in deployment.recent_dead_replicas[-1:]
        ]
        before = (self.poll.before or {}).get(deployment.name)
        is_same = before is not None and before.revision == deployment.target_version
        details = {
            "members": placed[:1] or last,
            "revision": deployment.target_version,
            "created_at": before.created_at if before and is_same else self.poll.failure_time(self.poll.deployed_at),
            "restarts": failures.failed_attempts(deployment, self.poll.deployed_at),
        }
        return self._placeholder(InstancePhase.CRASH_LOOPING, reason).model_copy(update=details)
