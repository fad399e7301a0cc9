"""Tells whether an endpoint's replicas serve several models, as when a selector is too wide.

A LoRA adapter, another name of the same model, and either side of a rollout are not second models.
"""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from endpoints.models import Endpoint, Replica
from endpoints.snapshot import EndpointView, ReplicaView
from gpulse.clients.platforms.base import SelectedWorkload
from gpulse.clients.serving_roles import ServingRole

_MAX_ROLLOUT_PAUSE = timedelta(hours=1)
_DEPLOYED_TOGETHER = timedelta(minutes=5)


@dataclass
class ModelGroup:
    """The replicas that serve one model, or that a rollout is taking from one model to another."""

    name: str
    names: set[str]  # every base model that belongs to it
    replica_ids: set[int] = field(default_factory=set)
    workloads: list[SelectedWorkload] = field(default_factory=list)

    @property
    def gone_at(self) -> datetime | None:
        return max((workload.gone_at for workload in self.workloads if workload.gone_at), default=None)


def model_groups(endpoint: EndpointView, now: datetime) -> list[ModelGroup]:
    """Return a group for each model, in order of name, if there are several. Otherwise return none."""
    found = _of_workloads(endpoint) if endpoint.row.spec.platform else _of_listed_replicas(endpoint, now)
    groups: list[ModelGroup] = []
    for group in sorted(found, key=lambda group: group.name, reverse=True):
        for other in [other for other in groups if other.names & group.names]:
            groups.remove(other)
            group.names |= other.names
            group.replica_ids |= other.replica_ids
            group.workloads += other.workloads
        groups.insert(0, group)
    return groups if len(groups) > 1 else []


def is_changing_hands(endpoint: EndpointView, now: datetime) -> bool:
    """Return whether a workload is so new that it may yet replace another, as in a blue-green deployment."""
    workloads = _workloads(endpoint)
    return any(_has_successor(workload, workloads, now) for workload in workloads if not workload.gone_at)


def unidentified_replicas(endpoint: EndpointView) -> set[int]:
    """Return the ids of the replicas that may turn out to serve a second model, since theirs is not known yet."""
    if not (groups := _of_workloads(endpoint)):
        return set()
    engines = {replica.row.pk for replica in endpoint.replicas if replica.runs_engine}
    return engines.difference(*(group.replica_ids for group in groups))


def mark_lost_models(row: Endpoint, workloads: list[SelectedWorkload]) -> None:
    """Note on each workload that is gone what it served, and whether that is lost, since its replicas will expire."""
    if not (gone := [workload for workload in workloads if workload.gone_at]):
        return
    keys = [key for workload in workloads for key in workload.instances]
    by_key = {replica.key: replica for replica in Replica.objects.filter(endpoint=row.pk, key__in=keys)}
    offered = {workload.model for workload in workloads if not workload.gone_at and not _is_path(workload.model)}
    for key in (key for workload in workloads if not workload.gone_at for key in workload.instances):
        if key in by_key and (identity := by_key[key].observation.identity):
            offered |= {identity.base_model, *identity.models}
    for workload in gone:
        replicas = [by_key[key] for key in workload.instances if key in by_key]
        workload.served = workload.served or sorted(set(filter(None, map(_base_model, replicas))))
        names = set(filter(None, [*workload.served, workload.model]))
        is_router = any(replica.role == ServingRole.ROUTER for replica in replicas)
        workload.is_lost = bool(names) and not (names & offered or is_router or _is_replaced(workload, workloads))


def _is_path(model: str | None) -> bool:
    return model is not None and model.startswith("/")


def _base_model(replica: ReplicaView | Replica) -> str | None:
    return replica.observation.identity.base_model if replica.observation.identity else None


def _with_aliases(names: set[str], replicas: list[ReplicaView], bases: set[str | None]) -> set[str]:
    """Add the other replicas' base models that these replicas also answer to."""
    identities = filter(None, (replica.observation.identity for replica in replicas))
    return names | {model for identity in identities for model in identity.models if model in bases}


def _of_listed_replicas(endpoint: EndpointView, now: datetime) -> list[ModelGroup]:
    bases = set(map(_base_model, endpoint.replicas))
    if len(bases - {None}) < 2:
        return []
    groups = []
    for replica in endpoint.replicas:
        if name := _base_model(replica):
            switch = replica.observation.model_switch
            names = {name, switch.before} if switch and now - switch.at < _MAX_ROLLOUT_PAUSE else {name}
            groups.append(ModelGroup(name, _with_aliases(names, [replica], bases), {replica.row.pk}))
    return groups


def _workloads(endpoint: EndpointView) -> list[SelectedWorkload]:
    return endpoint.row.platform.snapshot.workloads if endpoint.row.platform.snapshot else []


def _of_workloads(endpoint: EndpointView) -> list[ModelGroup]:
    """Return a group for each workload whose model is known, from its engines or else from its launch settings."""
    if not (workloads := _workloads(endpoint)):
        return []
    by_key = {replica.row.key: replica for replica in (*endpoint.retired, *endpoint.replicas)}
    bases, groups = set(map(_base_model, by_key.values())), []
    for workload in workloads:
        replicas = [by_key[key] for key in workload.instances if key in by_key]
        if _is_replaced(workload, workloads) or any(replica.role == ServingRole.ROUTER for replica in replicas):
            continue
        served = sorted(filter(None, map(_base_model, replicas))) or workload.served
        if name := next(iter(served), workload.model):
            # A path in the launch settings may hold any model, so it matches others only while no engine has answered.
            declared = [workload.model] if workload.model and not (served and _is_path(workload.model)) else []
            ids = set() if workload.gone_at else {replica.row.pk for replica in replicas}
            groups.append(ModelGroup(name, _with_aliases({*served, *declared}, replicas, bases), ids, [workload]))
    return groups


def _is_replaced(workload: SelectedWorkload, workloads: list[SelectedWorkload]) -> bool:
    return workload.gone_at is not None and _has_successor(workload, workloads, workload.gone_at)


def _has_successor(workload: SelectedWorkload, workloads: list[SelectedWorkload], at: datetime) -> bool:
    return any(
        other.created_at - workload.created_at > _DEPLOYED_TOGETHER
        and -_DEPLOYED_TOGETHER < at - other.created_at < _MAX_ROLLOUT_PAUSE
        for other in workloads
        if not other.gone_at
    )
