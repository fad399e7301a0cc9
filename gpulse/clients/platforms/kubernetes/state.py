"""The state that one Kubernetes poll passes to the next, stored in the snapshot's `memo`."""

from datetime import datetime

from pydantic import BaseModel


class ReplicaFailure(BaseModel):
    """One failure of a replica. In a multi-node engine, it includes the exits of the other ranks."""

    id: str
    at: datetime
    ends: list[str]  # the ids of its container exits
    pods: list[str]
    run_seconds: float = 0
    was_ready: bool | None = None
    named: str | None = None  # the id of the exit that was last reported as the cause
    is_explained: bool = False
    tries: int = 0  # attempts to read its logs


class ReplicaHistory(BaseModel):
    """What earlier polls showed of one replica."""

    seen_at: datetime
    ends: dict[str, int] = {}  # the number of exits of each container
    failure: ReplicaFailure | None = None  # the latest failure
    streak: int = 0  # consecutive failures without a stable ready period
    is_looping: bool = False
    revision: str | None = None
    run: str = ""  # identifies the run of the leader's container that the fields below describe
    ready_since: datetime | None = None
    was_ready: bool | None = None
    startup_due_at: datetime | None = None
    has_startup: bool = False
    version: str | None = None


class ResourcePause(BaseModel):
    """A period in which a resource is not requested, after a request for it failed."""

    until: datetime
    note: str
    is_refusal: bool = False


class KnownHost(BaseModel):
    """A node that has hosted one of the endpoint's pods."""

    used_at: datetime
    asked_at: datetime
    address: str | None = None
    is_deleted: bool = False


class LastPods(BaseModel):
    """What the last pods of a workload or a role showed about how they would end."""

    owner_kind: str = ""
    disrupted: list[str] = []  # the identities of those that were evicted or preempted, or lost their node
    terminated_together: int = 0  # their number, if all were deleted at once
    is_autoscaled: bool = False  # their stack scales to zero when idle
    has_served: bool = False  # they or their predecessors were ready


class SplitHistory(BaseModel):
    """What a disaggregated deployment looked like when it last had both roles."""

    is_decode_declared: bool = False  # False if its decode pods name no role
    decode_revisions: list[str] = []
    is_prefill_listable: bool = False  # a list of Deployments and StatefulSets would show its prefill workload
    prefill_owners: list[str] = []  # the names of those Deployments and StatefulSets


class KubernetesState(BaseModel):
    split: SplitHistory | None = None
    last_prefill_pods: LastPods = LastPods()
    has_router: bool = False
    has_workers: bool = False  # behind that router
    hosts: dict[str, KnownHost] = {}
    tracks: dict[str, ReplicaHistory] = {}
    pauses: dict[str, ResourcePause] = {}  # by resource name
    # These describe the last pods that were listed.
    last_pods: LastPods = LastPods()
    were_pods_disrupted: bool = False
    failed_pods: list[str] = []
    has_listed_owner: bool = False  # they belong to Deployments or StatefulSets
