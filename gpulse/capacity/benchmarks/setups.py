"""Notes an endpoint's settings for a run, and shows which of them differed between two."""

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
    details = [engine.details for one in replicas for engine in one.engines]
    instances = [one.instance for one in replicas if one.instance]
    identities = [one.observation.identity for one in replicas if one.observation.identity]
    launches = [_flags(launch) for one in replicas if (launch := _launch(one))]
    names = dict.fromkeys(name for flags in launches for name in flags)
    gpus = {gpu.uuid: gpu for one in replicas for gpu in one.gpus}
    return RunSetup(
        engine=endpoint.engine,
        models=endpoint.models,
        versions=_distinct(one.version for one in identities)
        or _distinct(one.version for one in details)
        or _distinct(one.version for one in instances),
        images=_distinct(one.image for one in instances) or _distinct(one.image for one in details),
        drivers=_distinct(one.node.report.driver.version for one in replicas if one.node and one.node.report),
        flags={name: " | ".join(sorted({flags.get(name, UNSET) for flags in launches})) for name in names},
        replica_keys=[one.row.key for one in replicas],
        gpus=[RunGpu(uuid=gpu.uuid, node=gpu.node.name, name=gpu.name) for gpu in gpus.values()],
        traits=endpoint.row.traits,
    )


def _distinct(values: Iterable[str | None]) -> list[str]:
    return sorted({value for value in values if value})


def _launch(replica: ReplicaView) -> Launch | None:
    """Secrets were taken out of either before it was stored."""
    seen = next((engine.launch for engine in replica.engines if engine.details.flags_complete), None)
    return seen or replica.declared_launch


def _flags(launch: Launch) -> dict[str, str]:
    flags = {f"--{name}": value for name, value in launch.flags.items() if name not in _LISTEN_FLAGS}
    variables = {name: value for name, value in launch.environment.items() if "VISIBLE_DEVICES" not in name}
    return {"--model": launch.model or UNSET, **flags, **variables}


def describe_setup(run: Run) -> dict[str, str]:
    """In words, and empty where unknown."""
    setup = run.setup or RunSetup()
    cards = Counter(card.name or "GPU" for card in setup.gpus)
    return {
        "Model": run.summary.model or ", ".join(setup.models),
        "Engine": setup.engine or "",
        "Version": ", ".join(setup.versions),
        "Image": ", ".join(setup.images),
        "Replicas": str(run.replicas or ""),
        "GPUs": ", ".join(f"{count} \N{MULTIPLICATION SIGN} {name}" for name, count in sorted(cards.items())),
        "Driver": ", ".join(setup.drivers),
        "Target": run.target_url,
    }


def differences(before: Run, after: Run) -> list[SettingDifference]:
    """What is unknown of either is no difference."""
    old, new = describe_setup(before), describe_setup(after)
    pairs = {name: (old[name], new[name]) for name in old if old[name] and new[name]}
    if before.setup and after.setup and (old := before.setup.flags) and (new := after.setup.flags):
        pairs |= {name: (old.get(name, UNSET), new.get(name, UNSET)) for name in old | new}
    return [SettingDifference(name, *pair) for name, pair in pairs.items() if pair[0] != pair[1]]
