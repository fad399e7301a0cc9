"""What one reading leaves for the next."""

from datetime import datetime

from pydantic import BaseModel


class ReplicaFailure(BaseModel):
    """One failure of a replica. In a multi-node engine it takes the other ranks with it."""

    id: str
    at: datetime
    ends: list[str]  # the ids of the ends that belong to it
    pods: list[str]
    run_seconds: float = 0
    was_ready: bool | None = None
    named: str | None = None  # the end that the server was last told of
    is_explained: bool = False
    tries: int = 0  # at its logs


class ReplicaHistory(BaseModel):
    """Of one replica."""

    seen_at: datetime
    ends: dict[str, int] = {}  # how often each container has ended
    failure: ReplicaFailure | None = None  # the last
    streak: int = 0  # failures since it was last ready for long
    is_looping: bool = False
    revision: str | None = None
    run: str = ""  # the start of the leader's container that the fields below are about
    ready_since: datetime | None = None
    was_ready: bool | None = None
    startup_due_at: datetime | None = None
    has_startup: bool = False
    version: str | None = None


class ResourcePause(BaseModel):
    until: datetime
    note: str
    is_refusal: bool = False


class KnownHost(BaseModel):
    """A node that has had one of the pods."""

    used_at: datetime
    asked_at: datetime
    address: str | None = None
    is_deleted: bool = False


class KubernetesState(BaseModel):
    hosts: dict[str, KnownHost] = {}
    tracks: dict[str, ReplicaHistory] = {}
    pauses: dict[str, ResourcePause] = {}  # by the resource that is not asked for
