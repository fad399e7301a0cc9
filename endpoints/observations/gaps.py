"""The periods in which gpulse was not watching a replica. They count towards no duration that leads to an alert."""

from datetime import datetime, timedelta

from pydantic import RootModel

_KEPT_GAPS = 20


class MonitoringGaps(RootModel[list[tuple[datetime, datetime]]]):
    """A sorted list of (start, end) periods that do not overlap."""

    root: list[tuple[datetime, datetime]] = []

    def including(self, start: datetime, end: datetime) -> "MonitoringGaps":
        """Return these gaps merged with one more. Only the newest are kept."""
        merged: list[tuple[datetime, datetime]] = []
        for first, last in sorted([*self.root, (start, max(start, end))]):
            if merged and first <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
            else:
                merged.append((first, last))
        return MonitoringGaps(merged[-_KEPT_GAPS:])

    def unwatched(self, start: datetime, end: datetime) -> timedelta:
        """Return how much of the period lies in a gap."""
        overlaps = (min(end, last) - max(start, first) for first, last in self.root)
        return sum((overlap for overlap in overlaps if overlap > timedelta()), timedelta())

    def watched(self, start: datetime, end: datetime) -> timedelta:
        """Return how much of the period lies outside the gaps."""
        return end - start - self.unwatched(start, end)

    def back_from(self, end: datetime, watched: timedelta) -> datetime:
        """Count the duration `watched` back from `end`, skipping gaps in monitoring, and return that time."""
        start = end - watched
        for first, last in reversed(self.root):
            if first < end and last > start:
                start -= min(last, end) - first
        return start
