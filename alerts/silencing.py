"""Silences and maintenance windows. They hold back what would be sent as firing, and nothing else."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from alerts.matching import Matcher
from alerts.models import Incident, Silence
from alerts.spec import AlertSettings

# Longer than any event is remembered.
_KEPT_FOR = timedelta(hours=2)


@dataclass(frozen=True)
class Hush:
    matcher: Matcher
    until: datetime
    name: str  # completes "Silenced by ..."


def hushes_at(now: datetime, settings: AlertSettings) -> list[Hush]:
    """The longest first."""
    return RecentSilences(now, settings).active


def hush_for(incident: Incident, hushes: list[Hush]) -> Hush | None:
    return next((hush for hush in hushes if hush.matcher.matches(incident)), None)


class RecentSilences:
    """The silences and maintenance windows that are in force, or lately were."""

    def __init__(self, now: datetime, settings: AlertSettings) -> None:
        recent = Silence.objects.filter(starts_at__lte=now, ends_at__gt=now - _KEPT_FOR)
        self._silences = [(silence, silence.matcher) for silence in recent]
        self._windows = settings.maintenance
        active = [
            Hush(matcher, one.ends_at, one.created_by + (f" ({one.comment})" if one.comment else ""))
            for one, matcher in self._silences
            if one.ends_at > now
        ]
        for window in self._windows:
            if until := window.ends_at(now):
                active.append(Hush(window, until, f"the maintenance window {window.name}"))
        self.active = sorted(active, key=lambda hush: hush.until, reverse=True)

    def in_force(self, incident: Incident) -> list[Hush]:
        """Those that match the incident now, the longest first."""
        return [hush for hush in self.active if hush.matcher.matches(incident)]

    def last_end(self, incident: Incident, start: datetime, end: datetime) -> datetime | None:
        """When the last one ends or ended, of those that matched the incident at some time from `start` to `end`."""
        ends = [
            silence.ends_at
            for silence, matcher in self._silences
            if silence.starts_at <= end
            and silence.ends_at >= start
            and silence.starts_at < silence.ends_at
            and matcher.matches(incident)
        ]
        windows = [window for window in self._windows if window.matches(incident)]
        return max(
            filter(None, [*ends, *(window.ends_at(at) for window in windows for at in (start, end))]), default=None
        )
