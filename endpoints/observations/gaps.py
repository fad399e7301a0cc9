"""The times at which gpulse was not watching a replica. No clock that leads to an alert runs through them."""

from datetime import datetime, timedelta

from pydantic import RootModel

_KEPT_GAPS = 20


class MonitoringGaps(RootModel[list[tuple[datetime, datetime]]]):
    """Starts and ends, in order and apart."""

    root: list[tuple[datetime, datetime]] = []

    def including(self, start: datetime, end: datetime) -> "MonitoringGaps":
        merged: list[tuple[datetime, datetime]] = []
        for first, last in sorted([*self.root, (start, max(start, end))]):
            if merged and first <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
            else:
                merged.append((first, last))
        return MonitoringGaps(merged[-_KEPT_GAPS:])

    def unwatched(self, start: datetime, end: datetime) -> timedelta:
        overlaps = (min(end, last) - max(start, first) for first, last in self.root)
        return sum((overlap for overlap in overlaps if overlap > timedelta()), timedelta())

    def watched(self, start: datetime, end: datetime) -> timedelta:
        return end - start - self.unwatched(start, end)

    def back_from(self, end: datetime, watched: timedelta) -> datetime:
        """The start from which that much was watched until `end`."""
        start = end - watched
        for first, last in reversed(self.root):
            if first < end and last > start:
                start -= min(last, end) - first
        return start
