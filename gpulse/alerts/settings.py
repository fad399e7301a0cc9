"""The `alerts` section of fleet.yaml: waiting times, rule overrides and maintenance windows."""

from datetime import timedelta
from typing import Annotated, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field

from endpoints.snapshot_loader import RECENT
from gpulse.alerts.matchers import MaintenanceWindow
from gpulse.alerts.rule_overrides import RuleOverrides
from gpulse.common.durations import Duration
from gpulse.common.names import TextLine
from gpulse.core.stored_settings import StoredSettings
from gpulse.diagnosis.budget import ReservedMemoryGuideline


def _without_sign(value: object) -> object:
    return value.removesuffix("%").strip() if isinstance(value, str) else value


def _a_percentage(value: float) -> float:
    if not (value == 0 or 1 <= value <= 90):
        raise ValueError("must be a percentage from 1 to 90, or 0; write 10 for a tenth")
    return value


def _within_memory(value: timedelta) -> timedelta:
    if not timedelta(seconds=1) <= value <= RECENT:
        raise ValueError("must be from 1s to 1h")
    return value


def _never_or_not_at_once(value: timedelta) -> timedelta:
    if timedelta(0) < value < timedelta(seconds=1):
        raise ValueError("must be at least 1s, or 0s for never")
    return value


Percent = Annotated[float, BeforeValidator(_without_sign), AfterValidator(_a_percentage)]


class AlertSettings(StoredSettings):
    section: ClassVar[str] = "alerts"

    pending: Duration = timedelta(seconds=30)
    group_wait: Duration = timedelta(seconds=10)
    stable_after: Annotated[Duration, AfterValidator(_within_memory)] = timedelta(minutes=10)
    idle_after: Duration = timedelta(minutes=30)
    repeat_interval: Annotated[Duration, AfterValidator(_never_or_not_at_once)] = timedelta(hours=4)
    rules: dict[TextLine, RuleOverrides] = {}
    maintenance: Annotated[list[MaintenanceWindow], Field(max_length=200)] = []
    reserved_limit_percent: Percent = 10
    headroom_percent: Percent = 10

    @property
    def guideline(self) -> ReservedMemoryGuideline:
        return ReservedMemoryGuideline(self.reserved_limit_percent / 100, self.headroom_percent / 100)
