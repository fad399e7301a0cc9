"""One deployment's replicas as instances, and their failures as terminations."""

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
    actor_id: str | None = None  # whose log may say more


@dataclass(frozen=True)
class ApplicationPoll:
    """A reading of one application."""

    now: datetime
    ray_now: float
    deployed_at: float
    before: Mapping[str, Instance] | None  # None at the first reading

    def ours(self, ray_time: float) -> datetime:
        """By age, since the two clocks may differ."""
        return self.now - timedelta(seconds=min(max(0, self.ray_now - ray_time), 1e9)) if ray_time else self.now

    def of_failure(self, not_before: float) -> datetime:
        """Ray says when a replica began, but not when it ended."""
        return self.ours(not_before) if self.before is None else self.now


@dataclass(frozen=True)
class DeploymentPoll:
    deployment: ServeDeployment
    launch: str | None
    seen: DeploymentState | None
    moment: ApplicationPoll

    @cached_property
    def _start_failure(self) -> str | None:
        return failures.start_failure(self.deployment, self.moment.deployed_at, self.seen or DeploymentState())

    @cached_property
    def _unhealthy(self) -> list[ServeReplica]:
        return failures.failed_health_checks(self.deployment, self.seen)

    def remembered(self) -> DeploymentState:
        return DeploymentState(
            deploy=failures.deploy_id(self.deployment, self.moment.deployed_at),
            target=self.deployment.target_num_replicas,
            running=[one.replica_id for one in self.deployment.replicas if one.state == "RUNNING"],
            headline=self._start_failure,
        )

    def instances(self) -> list[Instance]:
        deployment = self.deployment
        if self._start_failure is not None:
            attempts = [one for one in deployment.replicas if one.state == "STARTING" and deployment.is_current(one)]
            others = [self._instance(one) for one in deployment.replicas if one not in attempts]
            return [*others, self._failing(attempts)]
        found = [self._instance(one) for one in deployment.replicas]
        if deployment.has_failed and all(one.phase in (InstancePhase.READY, InstancePhase.DRAINING) for one in found):
            said = [message_evidence(deployment)]
            trouble = failures.health_check_problem(deployment).model_copy(update={"evidence": said})
            found.append(self._stand_in(InstancePhase.FAILED, trouble.summary, trouble))
        elif deployment.target_num_replicas and all(one.phase is InstancePhase.DRAINING for one in found):
            found.append(self._stand_in(InstancePhase.STARTING, "Ray has not made its replica yet"))
        return found

    def ends(self) -> list[ReplicaExit]:
        deployment, found = self.deployment, []
        for replica in self._unhealthy:
            key = self._key(replica)
            termination = Termination(
                id=key,
                instance=key,
                at=self.moment.now,
                how=f"the replica {key} had failed its health check, and Ray stopped it",
                was_ready=True,
                otherwise=failures.health_check_problem(deployment),
            )
            found.append(ReplicaExit(termination, replica.actor_id))
        if error := failures.error_of(deployment):
            began = max((one.start_time_s for one in deployment.recent_dead_replicas), default=0)
            termination = Termination(
                id=f"{deployment.name} {deployment.target_version} {error.id}",
                instance=deployment.name,
                at=self.moment.of_failure(max(began, self.moment.deployed_at)),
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
        before = (self.moment.before or {}).get(key)
        phase, reason, trouble = self._phase(replica, before)
        created_at = (before.created_at if before else None) or self.moment.ours(replica.start_time_s)
        since = created_at if replica.state == "STARTING" else None
        if before:
            since = before.since if before.phase is phase else None
        # Ray shows only the newest config, which a replica that is already running was not started with.
        launch = (before.launch if before else None) or (self.launch if self.deployment.is_current(replica) else None)
        return Instance(
            key=key,
            part=self.deployment.name,
            phase=phase,
            since=since,
            reason=reason,
            trouble=trouble,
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
        # Ray's one message may have gone on to another replica.
        is_unplaced = replica.pid is None and "to be scheduled" not in deployment.message
        if is_unplaced and before and before.phase is InstancePhase.BLOCKED:
            return before.phase, before.reason, before.trouble
        phase, reason, trouble = why_starting(deployment, replica)
        if deployment.has_failed:
            reason += ", in place of one that failed its health check"
        # One that is stopping still holds its GPU.
        is_next = any(one.is_stopping for one in deployment.replicas)
        return InstancePhase.STARTING if is_next else phase, reason, trouble

    def _stand_in(self, phase: InstancePhase, reason: str, trouble: PlatformProblem | None = None) -> Instance:
        name = self.deployment.name
        return Instance(key=name, part=name, phase=phase, reason=reason, trouble=trouble, launch=self.launch)

    def _failing(self, attempts: list[ServeReplica]) -> Instance:
        """Each attempt is a new replica, and after the last there is none. One instance stands for them all."""
        deployment = self.deployment
        outlook = "Ray has given up" if deployment.status == "DEPLOY_FAILED" and not attempts else "Ray tries again"
        reason = f"it fails to start, and {outlook}" + f": {self._start_failure}" * bool(self._start_failure)
        placed = [self._member(one) for one in attempts if one.pid]
        last = [
            InstanceMember(name=one.replica_id, node_address=one.node_ip)
            for one in deployment.recent_dead_replicas[-1:]
        ]
        before = (self.moment.before or {}).get(deployment.name)
        is_same = before is not None and before.revision == deployment.target_version
        details = {
            "members": placed[:1] or last,
            "revision": deployment.target_version,
            "created_at": before.created_at if before and is_same else self.moment.of_failure(self.moment.deployed_at),
            "restarts": failures.failed_attempts(deployment, self.moment.deployed_at),
        }
        return self._stand_in(InstancePhase.CRASH_LOOPING, reason).model_copy(update=details)
