"""Explains why a replica is still STARTING: Ray cannot schedule it, or it is loading slowly."""

import re

from pydantic import TypeAdapter, ValidationError

from gpulse.clients.platforms.base import InstancePhase, PlatformProblem
from gpulse.clients.platforms.ray_serve.launches import runs_engine
from gpulse.clients.platforms.ray_serve.masking import message_evidence
from gpulse.clients.platforms.ray_serve.objects import Resources, ServeDeployment, ServeReplica, sum_resources

_RESOURCES_IN_MESSAGE = re.compile(
    r"for each replica: ([\[{].{1,4000}?), total resources available: (\{[^}]{0,4000}\})"
)
_REQUESTED: TypeAdapter[Resources | list[Resources]] = TypeAdapter(Resources | list[Resources])
_FREE = TypeAdapter(Resources)
_ACCELERATOR = "accelerator_type:"
_NO_CAPACITY_FIX = (
    "Compare what a replica asks for with `ray status`. Free or add a node that has it, correct accelerator_type, or"
    " ask for fewer replicas or GPUs (tensor_parallel_size in engine_kwargs). If a node is on its way or a"
    " runtime_env is being installed, raise stuck_after."
)
_SLOW_LOAD_FIX = (
    "Read the replica's log in Ray's dashboard. The usual reason is a download at every start: keep the weights on"
    " the node, or in a bucket near it. If it only needs longer, raise start_timeout."
)
_SLOW_SETUP_FIX = "Read runtime_env_setup-*.log on its node. Put slow packages in the image instead of the runtime_env."


def why_starting(deployment: ServeDeployment, replica: ServeReplica) -> tuple[InstancePhase, str, PlatformProblem]:
    """Return the replica's phase, the reason, and the problem to report if the phase lasts.

    Ray's own message about a slow start appears only after 30 s.
    """
    name, message = deployment.name, deployment.message
    if replica.pid is not None:
        evidence = [message_evidence(deployment)] if "to initialize" in message else []
        summary = f"a replica of {name} is scheduled, but has not finished loading"
        return (
            InstancePhase.STARTING,
            "it is loading",
            PlatformProblem(cause="slow-start", summary=summary, fix=_SLOW_LOAD_FIX, evidence=evidence),
        )

    evidence = [
        "Its replica has no process yet.",
        *([message_evidence(deployment)] if "to be scheduled" in message else []),
    ]
    requested, free = _requested_and_free(deployment)
    missing = {resource: count for resource, count in requested.items() if free.get(resource, 0) < count}
    has_hidden_needs = runs_engine(deployment) and "GPU" not in requested and not _RESOURCES_IN_MESSAGE.search(message)
    # Treat any replica that requests a GPU as waiting for one. Ray sums free resources over all nodes, so there can
    # seem to be enough GPUs when no single node has enough.
    if not (missing or has_hidden_needs or "GPU" in requested or "label selector" in message):
        summary = f"a replica of {name} lacks no resource that Ray shows, but its process has not begun"
        problem = PlatformProblem(cause="slow-start", summary=summary, fix=_SLOW_SETUP_FIX, evidence=evidence)
        return InstancePhase.STARTING, "its process is being set up", problem
    wanted = "a GPU" if has_hidden_needs else _describe(missing or requested) or "a node"
    labelled = " that its label selector allows" * ("label selector" in message)
    problem = PlatformProblem(
        cause="no-capacity",
        summary=f"Ray cannot find {wanted}{labelled} for a replica of {name}",
        fix=_NO_CAPACITY_FIX,
        evidence=evidence,
        figures={"gpus_required": requested["GPU"]} if "GPU" in requested else {},
    )
    return InstancePhase.BLOCKED, f"it waits for {wanted}", problem


def _requested_and_free(deployment: ServeDeployment) -> tuple[Resources, Resources]:
    """Return the resources that a replica requests, and those that are free.

    For a placement group, Ray always reports that nothing is free.
    """
    match = _RESOURCES_IN_MESSAGE.search(deployment.message)
    try:
        if match:
            requested = _REQUESTED.validate_json(match[1])
            return sum_resources(requested if isinstance(requested, list) else [requested]), _FREE.validate_json(
                match[2]
            )
    except ValidationError:
        pass
    return deployment.needs, {}


def _describe(resources: Resources) -> str:
    kinds = [name.removeprefix(_ACCELERATOR) for name in resources if name.startswith(_ACCELERATOR)]
    counted = sorted((name for name in resources if not name.startswith(_ACCELERATOR)), key=lambda name: name != "GPU")
    parts = [f"{resources[name]:g} {name}" for name in counted]
    if kinds:
        gpus = parts.pop(0) if "GPU" in counted else "a GPU"
        parts.insert(0, f"{gpus} of type {kinds[0]}")
    return " and ".join(parts)
