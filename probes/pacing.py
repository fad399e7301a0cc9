"""When claimed work starts: at its due time, or, if that has passed, one after another from now."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta


@dataclass(frozen=True)
class Pacing:
    ahead: timedelta  # what starts within this is claimed
    is_staggered: bool

    def starts(self, due: Sequence[tuple[datetime, timedelta]], now: datetime, gap: timedelta) -> list[datetime]:
        """Of each due time and its interval. The next is due an interval after its start, so a stagger lasts."""
        crowd, position, starts = sum(at < now for at, _ in due), 0, []
        for at, interval in due:
            if not self.is_staggered:
                starts.append(now)
            elif at >= now:
                starts.append(at)
            else:
                starts.append(now + position * min(gap, interval / crowd))
                position += 1
        return starts


# Ticks come once a second, and one may be half a second late without delaying anything.
ON_TICKS = Pacing(timedelta(milliseconds=1500), is_staggered=True)
AT_ONCE = Pacing(timedelta(milliseconds=500), is_staggered=False)
