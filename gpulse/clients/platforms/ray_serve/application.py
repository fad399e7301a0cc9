"""Builds an application's snapshot from its deployments, its build status and the cluster's proxies."""

from gpulse.clients.platforms.base import (
    EndpointPart,
    Instance,
    InstancePhase,
    PlatformProblem,
    PlatformSnapshot,
    Termination,
)
from gpulse.clients.platforms.ray_serve.failures import DeploymentState, ServeError
from gpulse.clients.platforms.ray_serve.instances import ApplicationPoll, DeploymentPoll, ReplicaExit
from gpulse.clients.platforms.ray_serve.launches import launches_of, runs_engine
from gpulse.clients.platforms.ray_serve.masking import filtered_lines
from gpulse.clients.platforms.ray_serve.objects import ServeApplication, ServeCluster
from gpulse.diagnosis.changes import ConfigFormat

_BUILD = "(application)"
_PROXY = "(proxy)"
_SLOW_BUILD = PlatformProblem(
    cause="slow-start",
    summary="Ray has not finished building the application",
    fix="Read the controller's log and runtime_env_setup-*.log on the head node, for a slow install or import.",
)
_NO_PROXY = PlatformProblem(
    cause="proxy-unhealthy",
    summary="every proxy of Ray Serve is unhealthy, so no request gets in",
    fix="Read proxy_*.log in Ray's dashboard, and check that nothing else holds Serve's HTTP port.",
)


def build_snapshot(
    cluster: ServeCluster,
    application: ServeApplication,
    application_poll: ApplicationPoll,
    memo: dict[str, DeploymentState],
) -> tuple[PlatformSnapshot, list[ReplicaExit]]:
    """Return the snapshot and the replicas' exits. The caller adds the exits, after fetching their logs."""
    launches = {} if application.failed_to_build else launches_of(application)
    deployments = list(application.deployments.values())
    polls = [
        DeploymentPoll(deployment, launches.get(deployment.name), memo.get(deployment.name), application_poll)
        for deployment in deployments
    ]
    parts = [
        EndpointPart(
            name=deployment.name,
            desired=deployment.target_num_replicas,
            runs_engine=deployment.name in launches or runs_engine(deployment),
        )
        for deployment in deployments
    ]
    main = [part for part in parts if part.runs_engine] or list(parts)
    instances = [instance for poll in polls for instance in poll.instances()]
    exits = [replica_exit for poll in polls for replica_exit in poll.exits()]

    if application.failed_to_build:
        error = ServeError(application.message)
        reason = f"Ray could not build it, and has given up: {error.headline}"
        part_name = main[0].name if main else None
        instances.append(Instance(key=_BUILD, part=part_name, phase=InstancePhase.CRASH_LOOPING, reason=reason))
        exits.append(ReplicaExit(_failed_build(error, application_poll)))
    elif not deployments and application.status in ("NOT_STARTED", "DEPLOYING"):
        instances.append(
            Instance(key=_BUILD, phase=InstancePhase.STARTING, reason="Ray is building it", trouble=_SLOW_BUILD)
        )
    if deployments and cluster.proxies and all(proxy.status == "UNHEALTHY" for proxy in cluster.proxies.values()):
        parts.append(EndpointPart(name=_PROXY, desired=1, runs_engine=False))
        instances.append(Instance(key=_PROXY, part=_PROXY, phase=InstancePhase.FAILED, trouble=_NO_PROXY))

    scalers = [deployment.deployment_config.autoscaling_config for deployment in deployments]
    snapshot = PlatformSnapshot(
        instances=instances,
        parts=parts,
        desired=sum(part.desired for part in main) if main else None,
        scales_to_zero=any(scaler and scaler.min_replicas == 0 for scaler in scalers),
        form=ConfigFormat.RAY,
        notes=[
            f"Ray shows no vLLM engine_kwargs for {part.name}."
            " To have its settings checked, give the endpoint `launch`."
            for part in parts
            if part.runs_engine and part.name not in launches and not application.failed_to_build
        ],
        memo={poll.deployment.name: poll.next_state().model_dump() for poll in polls},
    )
    return snapshot, exits


def _failed_build(error: ServeError, application_poll: ApplicationPoll) -> Termination:
    return Termination(
        id=f"{_BUILD} {application_poll.deployed_at} {error.id}",
        instance=_BUILD,
        at=application_poll.failure_time(application_poll.deployed_at),
        how="Ray failed to build the application",
        was_ready=False,
        log_lines=filtered_lines(error.text),
    )
