"""An application as a snapshot: its deployments, and what is wrong outside any of them."""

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

_BUILD, _PROXY = "(application)", "(proxy)"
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
    cluster: ServeCluster, application: ServeApplication, moment: ApplicationPoll, memo: dict[str, DeploymentState]
) -> tuple[PlatformSnapshot, list[ReplicaExit]]:
    """The snapshot has no terminations yet, since their logs may have to be fetched."""
    launches = {} if application.failed_to_build else launches_of(application)
    deployments = list(application.deployments.values())
    readings = [DeploymentPoll(one, launches.get(one.name), memo.get(one.name), moment) for one in deployments]
    parts = [
        EndpointPart(
            name=one.name, desired=one.target_num_replicas, runs_engine=one.name in launches or runs_engine(one)
        )
        for one in deployments
    ]
    main = [part for part in parts if part.runs_engine] or list(parts)
    instances = [instance for reading in readings for instance in reading.instances()]
    ends = [end for reading in readings for end in reading.ends()]

    if application.failed_to_build:
        error = ServeError(application.message)
        reason = f"Ray could not build it, and has given up: {error.headline}"
        beside = main[0].name if main else None
        instances.append(Instance(key=_BUILD, part=beside, phase=InstancePhase.CRASH_LOOPING, reason=reason))
        ends.append(ReplicaExit(_failed_build(error, moment)))
    elif not deployments and application.status in ("NOT_STARTED", "DEPLOYING"):
        instances.append(
            Instance(key=_BUILD, phase=InstancePhase.STARTING, reason="Ray is building it", trouble=_SLOW_BUILD)
        )
    if deployments and cluster.proxies and all(one.status == "UNHEALTHY" for one in cluster.proxies.values()):
        parts.append(EndpointPart(name=_PROXY, desired=1, runs_engine=False))
        instances.append(Instance(key=_PROXY, part=_PROXY, phase=InstancePhase.FAILED, trouble=_NO_PROXY))

    scalers = [one.deployment_config.autoscaling_config for one in deployments]
    snapshot = PlatformSnapshot(
        instances=instances,
        parts=parts,
        desired=sum(part.desired for part in main) if main else None,
        scales_to_zero=any(scaler and scaler.min_replicas == 0 for scaler in scalers),
        form=ConfigFormat.RAY,
        notes=[
            f"Ray shows no vLLM engine_kwargs for {part.name}. To have its settings judged, give the endpoint `launch`."
            for part in parts
            if part.runs_engine and part.name not in launches and not application.failed_to_build
        ],
        memo={reading.deployment.name: reading.remembered().model_dump() for reading in readings},
    )
    return snapshot, ends


def _failed_build(error: ServeError, moment: ApplicationPoll) -> Termination:
    return Termination(
        id=f"{_BUILD} {moment.deployed_at} {error.id}",
        instance=_BUILD,
        at=moment.of_failure(moment.deployed_at),
        how="Ray failed to build the application",
        was_ready=False,
        log_lines=filtered_lines(error.text),
    )
