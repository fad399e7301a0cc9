"""Gives each replica of a disaggregated deployment its role, and remembers the roles that the deployment needs."""

from collections import Counter
from datetime import timedelta

from gpulse.clients.platforms.base import EndpointPart, Instance, InstancePhase, PlatformSnapshot, PollContext
from gpulse.clients.platforms.kubernetes.api import KubernetesApi
from gpulse.clients.platforms.kubernetes.discovery.deletion import LISTED_OWNERS, describe_last_pods, disappearance_of
from gpulse.clients.platforms.kubernetes.discovery.stacks import ROLE_WORD, owner_of
from gpulse.clients.platforms.kubernetes.groups import PodGroup
from gpulse.clients.platforms.kubernetes.objects import Pod
from gpulse.clients.platforms.kubernetes.owners import find_owners
from gpulse.clients.platforms.kubernetes.ports import DYNAMO_COMPONENT
from gpulse.clients.platforms.kubernetes.state import KubernetesState, SplitHistory
from gpulse.clients.platforms.settings import KubernetesSettings
from gpulse.clients.serving_roles import ServingRole, role_in_arguments, role_of

_WORKERS = "worker"
_MAX_REVISIONS = 20
_UNSPLIT_AFTER = timedelta(hours=1)
_Replicas = list[tuple[Instance, PodGroup]]


async def add_roles(
    snapshot: PlatformSnapshot,
    api: KubernetesApi,
    groups: list[PodGroup],
    state: KubernetesState,
    poll: PollContext[KubernetesSettings],
) -> None:
    """Set the instances' roles and parts, and the snapshot's parts."""
    by_key = {group.key: group for group in groups}
    replicas = [(instance, by_key[instance.key]) for instance in snapshot.instances]
    for instance, group in replicas:
        instance.role = _declared_role(group)
    named = {instance.key: _role_in_name(group) for instance, group in replicas}
    if state.split or {ServingRole.PREFILL, ServingRole.DECODE} <= set(named.values()):
        for instance, _ in replicas:
            instance.role = instance.role or named[instance.key]
    engines = [(instance, group) for instance, group in replicas if instance.role != ServingRole.ROUTER]
    staying = [(instance, group) for instance, group in engines if instance.phase is not InstancePhase.DRAINING]
    prefill = [(instance, group) for instance, group in staying if instance.role == ServingRole.PREFILL]
    decode = [(instance, group) for instance, group in staying if instance.role != ServingRole.PREFILL]
    prefill_pods = [group.leader.pod for instance, group in engines if instance.role == ServingRole.PREFILL]
    _remember_prefill_pods(state, prefill_pods, groups)
    if prefill and decode and (state.split or not _is_being_split(prefill, decode)):
        state.split = _remembered(state.split or SplitHistory(), prefill, decode)
    elif state.split and decode and not prefill:
        is_unsplit = await _is_unsplit(state.split, decode, api, poll.settings)
        if is_unsplit is None and not prefill_pods and not state.last_prefill_pods.disrupted:
            earlier = poll.earlier.prefill_disappearance if poll.earlier else None
            gone = disappearance_of(state.last_prefill_pods, earlier, poll.now)
            is_unsplit = gone.seems_harmless and poll.now - gone.at >= _UNSPLIT_AFTER
            snapshot.prefill_disappearance = None if is_unsplit else gone
        if is_unsplit:
            state.split = None
    for instance, group in engines:
        if instance.role != ServingRole.PREFILL:
            # llm-d and Dynamo label an unsplit deployment's pods `decode` too.
            instance.role = ServingRole.DECODE if state.split or _needs_other_role(group) else None
    state.has_router = state.has_router or len(engines) < len(replicas)
    _add_parts(snapshot, state)


def forget_split(snapshot: PlatformSnapshot) -> None:
    """Change a stored snapshot, so that it and the polls after it expect no prefill pods."""
    snapshot.memo.pop("split", None)
    snapshot.parts = [part for part in snapshot.parts if part.name != ServingRole.PREFILL]
    snapshot.prefill_disappearance = None


def _remember_prefill_pods(state: KubernetesState, live: list[Pod], groups: list[PodGroup]) -> None:
    """Describe the live prefill pods. If there are none, describe any that have ended and are still listed."""
    ended = (group for group in groups if not group.live)
    pods = live or [
        group.leader.pod for group in ended if (_declared_role(group) or _role_in_name(group)) == ServingRole.PREFILL
    ]
    if pods:
        state.last_prefill_pods = describe_last_pods(pods, state.last_prefill_pods)


def _add_parts(snapshot: PlatformSnapshot, state: KubernetesState) -> None:
    if not (state.split or state.has_router):
        return
    for instance in snapshot.instances:
        instance.part = instance.role if state.split or instance.role == ServingRole.ROUTER else _WORKERS
    counts = Counter(instance.part for instance in snapshot.instances)
    state.has_workers = state.has_workers or counts[ServingRole.ROUTER] < len(snapshot.instances)
    names: list[str] = [ServingRole.PREFILL, ServingRole.DECODE] if state.split else [_WORKERS] * state.has_workers
    snapshot.parts = [
        EndpointPart(name=name, desired=counts[name] or 1, runs_engine=name != ServingRole.ROUTER)
        for name in [*names, *[ServingRole.ROUTER] * state.has_router]
    ]


def _declared_role(group: PodGroup) -> ServingRole | None:
    leader = group.leader
    if leader.pod.metadata.labels.get(DYNAMO_COMPONENT) == "frontend":
        return ServingRole.ROUTER
    return role_of(leader.pod.metadata.labels, [*leader.container.command, *leader.container.args])


def _role_in_name(group: PodGroup) -> ServingRole | None:
    """Return the role in the pod's name, which is all that shows one in vLLM's production-stack."""
    words = ROLE_WORD.findall(group.leader.name)
    return next((role for role in ServingRole if words and words[-1].startswith(role)), None)


def _needs_other_role(group: PodGroup) -> bool:
    return role_in_arguments([*group.leader.container.command, *group.leader.container.args]) is not None


def _is_being_split(prefill: _Replicas, decode: _Replicas) -> bool:
    """Return whether the first prefill pods are still loading, while other pods serve whole requests."""
    return all(instance.phase is InstancePhase.STARTING for instance, _ in prefill) and any(
        instance.phase is InstancePhase.READY and not _needs_other_role(group) for instance, group in decode
    )


def _remembered(split: SplitHistory, prefill: _Replicas, decode: _Replicas) -> SplitHistory:
    revisions = [*split.decode_revisions, *filter(None, (instance.revision for instance, _ in decode))]
    owners = [owner_of(group.leader.pod.metadata) for _, group in prefill]
    return SplitHistory(
        is_decode_declared=any(instance.role for instance, _ in decode)
        or (split.is_decode_declared and not all(instance.phase is InstancePhase.READY for instance, _ in decode)),
        decode_revisions=list(dict.fromkeys(revisions))[-_MAX_REVISIONS:],
        is_prefill_listable=all(kind in LISTED_OWNERS for kind, _ in owners),
        prefill_owners=sorted({name for _, name in owners}),
    )


async def _is_unsplit(
    split: SplitHistory, decode: _Replicas, api: KubernetesApi, settings: KubernetesSettings
) -> bool | None:
    """Return whether the prefill pods are gone on purpose, so that the other pods now serve whole requests.

    Return None if those pods could, but nothing shows why the prefill pods went.
    """
    able = [instance for instance, group in decode if not _needs_other_role(group)]
    if not able:
        return False
    if split.is_decode_declared and any(instance.role is None for instance in able):
        return True
    owners = await find_owners(api, settings) if split.is_prefill_listable else None
    if owners and "deployments" not in api.pauses and "statefulsets" not in api.pauses:
        return not any(
            owner.metadata.name in split.prefill_owners
            or role_of(owner.spec.template.metadata.labels) == ServingRole.PREFILL
            for owner in owners
            if not owner.metadata.deletion_timestamp
        )
    return all(instance.revision and instance.revision not in split.decode_revisions for instance in able) or None
