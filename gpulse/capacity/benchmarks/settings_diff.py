"""Records an endpoint's settings at the time of a run, and lists those that differ between two runs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from endpoints.snapshot import EndpointView, ReplicaView
from gpulse.capacity.benchmarks.schemas import RunGpu, RunSetup
from gpulse.capacity.models import Run
from gpulse.diagnosis.launch import Launch

_LISTEN_FLAGS = ("port", "host")
UNSET = "unset"


@dataclass(frozen=True)
class SettingDifference:
    name: str
    before: str
    after: str


def setup_of(endpoint: EndpointView, replicas: Sequence[ReplicaView]) -> RunSetup:
    details = [engine.details for replica in replicas for engine in replica.engines]
    instances = [replica.instance for replica in replicas if replica.instance]
    identities = [replica.observation.identity for replica in replicas if replica.observation.identity]
    launches = [_flags(launch) for replica in replicas if (launch := _launch(replica))]
    names = dict.fromkeys(name for flags in launches for name in flags)
    gpus = {gpu.uuid: gpu for replica in replicas for gpu in replica.gpus}
    return RunSetup(
        engine=endpoint.engine,
        models=endpoint.models,
        versions=_distinct(identity.version for identity in identities)
        or _distinct(detail.version for detail in details)
        or _distinct(instance.version for instance in instances),
        images=_distinct(instance.image for instance in instances) or _distinct(detail.image for detail in details),
        drivers=_distinct(
            replica.node.report.driver.version for replica in replicas if replica.node and replica.node.report
        ),
        flags={name: " | ".join(sorted({flags.get(name, UNSET) for flags in launches})) for name in names},
        replica_keys=[replica.row.key for replica in replicas],
        gpus=[RunGpu(uuid=gpu.uuid, node=gpu.node.name, name=gpu.name) for gpu in gpus.values()],
        traits=endpoint.row.traits,
    )


def _distinct(values: Iterable[str | None]) -> list[str]:
    return sorted({value for value in values if value})


def _launch(replica: ReplicaView) -> Launch | None:
    """Return the launch that an agent observed for the replica, or else the launch that is declared for it.

    Both were stored with secrets removed.
    """
    observed = next((engine.launch for engine in replica.engines if engine.details.flags_complete), None)
    return observed or replica.declared_launch


def _flags(launch: Launch) -> dict[str, str]:
    flags = {f"--{name}": value for name, value in launch.flags.items() if name not in _LISTEN_FLAGS}
    variables = {name: value for name, value in launch.environment.items() if "VISIBLE_DEVICES" not in name}
    return {"--model": launch.model or UNSET, **flags, **variables}


def describe_setup(run: Run) -> dict[str, str]:
    """Return the run's setup as labelled text. An unknown value is an empty string."""
    setup = run.setup or RunSetup()
    gpu_counts = Counter(gpu.name or "GPU" for gpu in setup.gpus)
    return {
        "Model": run.summary.model or ", ".join(setup.models),
        "Engine": setup.engine or "",
        "Version": ", ".join(setup.versions),
        "Image": ", ".join(setup.images),
        "Replicas": str(run.replicas or ""),
        "GPUs": ", ".join(f"{count} \N{MULTIPLICATION SIGN} {name}" for name, count in sorted(gpu_counts.items())),
        "Driver": ", ".join(setup.drivers),
        "Target": run.target_url,
    }


def differences(before: Run, after: Run) -> list[SettingDifference]:
    """Return the settings that differ. A setting that is unknown for either run is left out."""
    old, new = describe_setup(before), describe_setup(after)
    pairs = {name: (old[name], new[name]) for name in old if old[name] and new[name]}
    if before.setup and after.setup and (old := before.setup.flags) and (new := after.setup.flags):
        pairs |= {name: (old.get(name, UNSET), new.get(name, UNSET)) for name in old | new}
    return [SettingDifference(name, *pair) for name, pair in pairs.items() if pair[0] != pair[1]]
