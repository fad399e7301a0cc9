"""What one reading leaves for the next."""

from datetime import datetime

from pydantic import BaseModel


class Failure(BaseModel):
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


class Track(BaseModel):
    """Of one replica."""

    seen_at: datetime
    ends: dict[str, int] = {}  # how often each container has ended
    failure: Failure | None = None  # the last
    streak: int = 0  # failures since it was last ready for long
    is_looping: bool = False
    revision: str | None = None
    run: str = ""  # the start of the leader's container that the fields below are about
    ready_since: datetime | None = None
    was_ready: bool | None = None
    startup_due_at: datetime | None = None
    has_startup: bool = False
    version: str | None = None


class Pause(BaseModel):
    until: datetime
    note: str
    is_refusal: bool = False


class Host(BaseModel):
    """A node that has had one of the pods."""

    used_at: datetime
    asked_at: datetime
    address: str | None = None
    is_deleted: bool = False


class Memo(BaseModel):
    hosts: dict[str, Host] = {}
    tracks: dict[str, Track] = {}
    pauses: dict[str, Pause] = {}  # by the resource that is not asked for
