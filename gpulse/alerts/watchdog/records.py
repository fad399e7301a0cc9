"""What the watchdog keeps outside the database. It holds receivers' secrets, so it is only ever stored encrypted."""

import hashlib
from datetime import datetime
from typing import Self
from uuid import UUID, uuid4

from pydantic import BaseModel, Field

from gpulse.alerts.receivers import KINDS
from gpulse.alerts.receivers.base import ReceiverConfig


class KnownReceiver(BaseModel):
    name: str
    kind: str
    target_json: str = Field(repr=False)

    @property
    def target(self) -> ReceiverConfig:
        return KINDS[self.kind].model_validate_json(self.target_json)

    @property
    def id(self) -> str:
        """Return an id that is the same for two receivers that reach the same people, whatever their names."""
        return hashlib.sha256(repr((self.kind, self.target.destination)).encode()).hexdigest()[:16]


class LastKnown(BaseModel):
    """What a process last read from the database."""

    receivers: list[KnownReceiver] = []
    silenced_until: datetime | None = None
    evaluated_at: datetime | None = None


class RefreshRequest(BaseModel):
    """A process that cannot reach the database asks the others to write their `LastKnown` to Redis."""

    id: UUID = Field(default_factory=uuid4)


class EvaluationOutage(BaseModel):
    """One stretch in which the rules were not evaluated, and who has been told of it."""

    key: UUID = Field(default_factory=uuid4)
    cause: str
    began_at: datetime
    opened_at: datetime
    ended_at: datetime | None = None
    # All three are by receiver id. A receiver in `tried` may have accepted the alert even if its response never came.
    tried: dict[str, KnownReceiver] = {}
    fired_at: dict[str, datetime] = {}
    resolved: set[str] = set()
    is_recorded: bool = False  # whether the outage has been stored as an incident

    def merge(self, other: Self) -> None:
        """Add what another copy of this record knows.

        Nothing is ever removed, so the order of merges does not matter.
        """
        self.ended_at = self.ended_at or other.ended_at
        self.tried |= other.tried
        self.fired_at |= {id: max(at, self.fired_at.get(id, at)) for id, at in other.fired_at.items()}
        self.resolved |= other.resolved
        self.is_recorded |= other.is_recorded


class OutageLog(BaseModel):
    """The recent outages. Ended ones are kept for a while, so that an outdated copy cannot open one again."""

    outages: dict[UUID, EvaluationOutage] = {}

    @property
    def open(self) -> list[EvaluationOutage]:
        return [outage for outage in self.outages.values() if outage.ended_at is None]

    def merge(self, other: Self) -> None:
        for key, outage in other.outages.items():
            self.outages.setdefault(key, outage).merge(outage)
