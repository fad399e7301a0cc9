"""Makes a wish of a model and its settings, or of a running endpoint."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from endpoints.memory.breakdowns import FleetMemory
from endpoints.snapshot import EndpointView, ReplicaView
from endpoints.state.status import READY
from fleet.hardware import hardware_of
from fleet.memory_pools import Pool, pools_of
from gpulse.capacity.placement.request import Kind, Wish
from gpulse.diagnosis.compatibility import Build, Workload
from gpulse.diagnosis.launch import Launch
from gpulse.diagnosis.memory.fit_request import assumptions_of
from gpulse.diagnosis.memory.gpus import MOST_DEVICES, CardError
from gpulse.diagnosis.memory.settings import NEWEST_VLLM, Parallelism
from gpulse.diagnosis.memory.shape import Shape
from gpulse.diagnosis.memory.sizing import Scenario


def wish_for_launch(shape: Shape, launch: Launch, version: str | None, build: Build, notes: Sequence[str]) -> Wish:
    count = Parallelism.of(launch).size
    if count > MOST_DEVICES:
        raise CardError(f"the parallel sizes come to more than {MOST_DEVICES} GPUs")
    scenario = Scenario(shape, launch, version, [])
    quantization = launch.value("quantization") or (shape.quantization.method if shape.quantization else None)
    # The tables of models and number formats are vLLM's.
    is_vllm = launch.engine == "vllm"
    workload = Workload(launch.value("dtype"), quantization, shape.architecture) if is_vllm else Workload()
    build = replace(build, vllm=(version or NEWEST_VLLM) if is_vllm else None)
    notes = [*notes, *assumptions_of(scenario), *_unless_built(build)]
    return Wish(launch.model or "this model", count, scenario, build, workload, notes)


def wish_like(endpoint: EndpointView, memory: FleetMemory) -> Wish | None:
    """After the replica of which most is known. None where no card of any is."""
    replicas = sorted(endpoint.replicas, key=lambda replica: (replica.row.state not in READY, not replica.engines))
    wishes = (wish for replica in replicas if (wish := _like_replica(replica, memory)))
    return next(wishes, None)


def _like_replica(replica: ReplicaView, memory: FleetMemory) -> Wish | None:
    engines = [engine for engine in memory.engines if engine.occupant.replica is replica]
    if not (pools := [pool for engine in engines for pool in engine.pools] or _last_pools(replica)):
        return None
    past = engines[0].ledger.reconstruction if engines else None
    last = replica.launches[-1] if replica.launches else None
    launch = past.record.launch if past else last.launch if last else replica.declared_launch or Launch()
    scenario, details = past.replay if past else None, last.details if last else None
    build = Build(past.record.version if past else None)
    workload = Workload(launch.value("dtype"), launch.value("quantization"))
    if details:
        build = replace(build, torch=details.torch_version, cuda=details.cuda_version)
        workload = Workload(workload.dtype, workload.quantization or details.quantization, details.architecture)
    if declared := replica.endpoint.row.spec.build:
        build = replace(build, **{name: value for name, value in asdict(declared.build()).items() if value})
    if launch.engine != "vllm":
        build, workload = replace(build, vllm=None), Workload()
    is_running = replica.row.state in READY
    basis = (
        "The memory model is fitted to what that replica logged and reports."
        if scenario
        else "Its model's size is not known, so only empty cards like its own are certain."
    )
    notes = [f"A new replica has the settings and the build of {replica.name}. {basis}", *_unless_built(build)]
    if replica.endpoint.platform_title:
        notes.append(f"Which nodes {replica.endpoint.platform_title} may use, and its quotas, are not checked.")
    return Wish(
        subject=replica.endpoint.row.name,
        gpu_count=max(Parallelism.of(launch).size, len(pools)),
        scenario=scenario,
        build=build,
        workload=workload,
        notes=notes,
        runs_on=[Kind.of(pool) for pool in pools],
        is_running=is_running,
        proven=[hardware_of(pool.gpu) for pool in pools] if is_running else [],
    )


def _last_pools(replica: ReplicaView) -> list[Pool]:
    """Of one that has ended, whose node is silent, or whose engine the agent does not know."""
    last = replica.launches[-1] if replica.launches else None
    gpus = replica.gpus or ([gpu for gpu in last.node.cards if gpu.uuid in last.gpu_uuids] if last else [])
    return [pool for gpu in gpus for pool in pools_of(gpu) if pool.may_host(last.launch_id if last else "")]


def _unless_built(build: Build) -> list[str]:
    return [] if build.cuda else ["The build's CUDA version is not known, so drivers were not checked against it."]
