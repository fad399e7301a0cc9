"""Decides when claimed work starts: at its due time or, if that has passed, staggered from now."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta


@dataclass(frozen=True)
class Pacing:
    ahead: timedelta  # work that starts within this time is claimed
    is_staggered: bool

    def starts(self, due: Sequence[tuple[datetime, timedelta]], now: datetime, gap: timedelta) -> list[datetime]:
        """Return a start time for each (due time, interval) pair. Overdue work is staggered, at most `gap` apart.

        The next run is due one interval after its start, so the stagger persists.
        """
        overdue, position, starts = sum(at < now for at, _ in due), 0, []
        for at, interval in due:
            if not self.is_staggered:
                starts.append(now)
            elif at >= now:
                starts.append(at)
            else:
                starts.append(now + position * min(gap, interval / overdue))
                position += 1
        return starts


# Ticks come once a second, and one may be half a second late without delaying anything.
ON_TICKS = Pacing(timedelta(milliseconds=1500), is_staggered=True)
AT_ONCE = Pacing(timedelta(milliseconds=500), is_staggered=False)
