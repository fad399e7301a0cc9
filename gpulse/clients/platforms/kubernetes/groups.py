"""Puts the ranks of a multi-node engine together as one replica."""

import re
from collections import defaultdict
from dataclasses import dataclass

from gpulse.clients.platforms.kubernetes.engines import RAY_CLUSTER, EnginePod

_LWS = "leaderworkerset.sigs.k8s.io"
_REVISIONS = (f"{_LWS}/template-revision-hash", "pod-template-hash", "controller-revision-hash")
_ADDRESS_FLAGS = ("master-addr", "dist-init-addr", "data-parallel-address")


@dataclass(frozen=True)
class PodGroup:
    key: str
    pods: list[EnginePod]  # by rank, with those that are over
    has_leader: bool = True
    size: int = 1  # how many ranks it should have, as far as is known

    @property
    def leader(self) -> EnginePod:
        return self.pods[0]

    @property
    def live(self) -> list[EnginePod]:
        return [one for one in self.pods if not one.pod.is_over]

    @property
    def is_elastic(self) -> bool:
        """A Ray cluster that runs Serve comes and goes by the worker. One under `vllm serve` needs them all."""
        return RAY_CLUSTER in self.leader.pod.metadata.labels and self.leader.launch is None

    @property
    def revision(self) -> str | None:
        labels = self.leader.pod.metadata.labels
        return next((labels[name] for name in _REVISIONS if name in labels), None)

    def describe(self, one: EnginePod) -> str:
        if len(self.pods) == 1 == self.size:
            return one.name
        if one is self.leader and self.has_leader:
            return f"{one.name} (rank 0, the leader)"
        return f"{one.name} (rank {rank})" if (rank := _rank(one)) else f"{one.name} (a worker)"


def _number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,6}", text) else None


def _node_count(one: EnginePod) -> int:
    return _number(one.pod.metadata.annotations.get(f"{_LWS}/size") or one.flag("nnodes")) or 1


def _statefulset_ordinal(one: EnginePod) -> tuple[str, int] | None:
    """Its StatefulSet, and its number in it."""
    name, _, ordinal = one.name.rpartition("-")
    is_in_set = any(owner.kind == "StatefulSet" for owner in one.pod.metadata.owner_references)
    return (name, number) if is_in_set and (number := _number(ordinal)) is not None else None


def _rank(one: EnginePod) -> int | None:
    """None for a worker whose number is not known."""
    labels = one.pod.metadata.labels
    if (index := _number(labels.get(f"{_LWS}/worker-index"))) is not None:
        return index
    if RAY_CLUSTER in labels:
        return 0 if labels.get("ray.io/node-type") == "head" else None
    rank = _number(one.flag("node-rank"))
    if rank is None and (place := _statefulset_ordinal(one)):  # the flag is often worked out from the pod's name
        rank = place[1] % _node_count(one)
    return rank or (None if one.flag("headless") == "true" else 0)


def _label_key(one: EnginePod) -> str | None:
    labels = one.pod.metadata.labels
    if f"{_LWS}/name" in labels and f"{_LWS}/group-index" in labels:
        return f"{labels[f'{_LWS}/name']}-{labels[f'{_LWS}/group-index']}"
    return labels.get(RAY_CLUSTER)


def missing_rank_selectors(groups: list[PodGroup]) -> list[str]:
    """For the ranks that the user's selector may have left out, as one for leaders does."""
    names = defaultdict(set)
    for group in groups:
        labels = group.leader.pod.metadata.labels
        is_short = len(group.pods) < max(group.size, 1 + (RAY_CLUSTER in labels)) or not group.has_leader
        if is_short and (label := next((name for name in (f"{_LWS}/name", RAY_CLUSTER) if name in labels), None)):
            names[label].add(labels[label])
    return [f"{label} in ({','.join(sorted(values))})" for label, values in names.items()]


def with_missing_ranks(pods: list[EnginePod], others: list[EnginePod]) -> list[EnginePod]:
    keys, known = {_label_key(one) for one in pods} - {None}, {one.name for one in pods}
    return [*pods, *(one for one in others if _label_key(one) in keys and one.name not in known)]


def groups_of(pods: list[EnginePod]) -> list[PodGroup]:
    members: dict[str, list[EnginePod]] = defaultdict(list)
    leaders = [one for one in pods if not _label_key(one) and _rank(one) == 0]
    for one in pods:
        members[_label_key(one) or (one.name if _rank(one) == 0 else _key_of_worker(one, leaders))].append(one)
    return [_group(key, ranks) for key, ranks in sorted(members.items())]


def _group(key: str, pods: list[EnginePod]) -> PodGroup:
    ordered = sorted(pods, key=lambda one: (_rank(one) != 0, one.pod.is_over, _rank(one) or 0, one.name))
    size = max(map(_node_count, pods))
    # One script for every rank, which decides on --headless as it runs, reads as workers alone.
    is_whole_set = len(pods) == size > 1 and _statefulset_ordinal(ordered[0]) is not None
    return PodGroup(key, ordered, (_rank(ordered[0]) == 0 or is_whole_set) and not ordered[0].pod.is_over, size)


def _leader_address(one: EnginePod) -> str | None:
    return re.sub(r":\d+$", "", address) if (address := one.flag(*_ADDRESS_FLAGS)) else None


def _key_of_worker(worker: EnginePod, leaders: list[EnginePod]) -> str:
    address, place = _leader_address(worker), _statefulset_ordinal(worker)
    first = f"{place[0]}-{place[1] - place[1] % _node_count(worker)}" if place else None
    live = [one for one in leaders if not one.pod.is_over]
    spanning = [one for one in live if _node_count(one) > 1 or one.flag("data-parallel-size-local", *_ADDRESS_FLAGS)]
    # In a rollout there are two leaders at one address, and a worker belongs to the one that is staying.
    staying = [one for one in spanning if bool(one.pod.deleted_at) == bool(worker.pod.deleted_at)]
    for fitting in (
        [one for one in live if address and (address == one.pod.status.pod_ip or address.split(".")[0] == one.name)],
        [one for one in live if one.name == first],
        [one for one in spanning if address and address == _leader_address(one)],
        [one for one in staying if address and address == _leader_address(one)],
        [one for one in staying if not (address and _leader_address(one))],
        [] if spanning else live,
    ):
        if len(fitting) == 1:
            return fitting[0].name
    return first or worker.name
