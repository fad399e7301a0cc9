"""Matchers select incidents by rule, endpoint, node and labels.

A maintenance window is a matcher with a weekly time.
"""

from datetime import UTC, datetime, time, timedelta
from typing import Annotated, Protocol
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field

from gpulse.common.durations import Duration
from gpulse.common.names import Name, TextLine
from gpulse.core.api.label_filter import has_labels as has_labels
from gpulse.core.api.label_filter import matches_pattern
from gpulse.core.stored_settings import StrictModel

Labels = Annotated[dict[TextLine, TextLine], Field(max_length=50)]


class Matchable(Protocol):
    rule: str
    endpoint: str | None
    node: str | None
    labels: dict[str, str]


class Matcher(StrictModel):
    """Selects the incidents that match every field given, so an empty matcher selects all. `*` stands for any text."""

    rule: TextLine | None = None
    endpoint: TextLine | None = None
    node: TextLine | None = None
    labels: Labels = {}

    def matches(self, incident: Matchable) -> bool:
        named = ((self.rule, incident.rule), (self.endpoint, incident.endpoint), (self.node, incident.node))
        return all(matches_pattern(pattern, value) for pattern, value in named if pattern) and has_labels(
            incident.labels, self.labels
        )

    def describe(self) -> str:
        named = [f"{name} {value}" for name in ("rule", "endpoint", "node") if (value := getattr(self, name))]
        return ", ".join([*named, *(f"{name}={value}" for name, value in self.labels.items())]) or "everything"


DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_WEEK = timedelta(days=7)


def _days(value: object) -> object:
    words = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(words, list):
        return value
    found = [
        next((day for day in DAYS if len(str(word)) > 2 and day.startswith(str(word).lower())), None) for word in words
    ]
    if None in found:
        raise ValueError("must be days of the week, such as sat sun")
    return [day for day in DAYS if day in found]


def _time_of_day(value: object) -> object:
    return value.strip().zfill(5) if isinstance(value, str) else value


def _without_offset(value: time) -> time:
    if value.tzinfo:
        raise ValueError("must be a time such as 02:00; its zone goes in timezone")
    return value


def _zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError("must be a time zone such as UTC or Europe/Berlin") from None
    return name


def _within_a_week(length: timedelta) -> timedelta:
    if not timedelta(minutes=1) <= length < _WEEK:
        raise ValueError("must be at least 1m, and under 7d")
    return length


class MaintenanceWindow(Matcher):
    name: Name
    # The days on which the window starts; empty means every day.
    days: Annotated[list[str], BeforeValidator(_days)] = []
    start: Annotated[time, BeforeValidator(_time_of_day), AfterValidator(_without_offset)]
    duration: Annotated[Duration, AfterValidator(_within_a_week)]
    timezone: Annotated[str, AfterValidator(_zone)] = "UTC"

    def ends_at(self, now: datetime) -> datetime | None:
        """Return when the window ends if it is open at `now`, and otherwise None."""
        zone = ZoneInfo(self.timezone)
        for back in range(8):
            day = now.astimezone(zone).date() - timedelta(days=back)
            start = datetime.combine(day, self.start, zone).astimezone(UTC)
            if (not self.days or DAYS[day.weekday()] in self.days) and start <= now < start + self.duration:
                return start + self.duration
        return None
