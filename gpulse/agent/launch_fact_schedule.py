"""Launch facts go out in a few reports after they change, in case one is lost, and then now and again."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpulse.protocol.report import LaunchFacts

REPEAT_REPORTS = 3
REFRESH_SECONDS = 300


@dataclass
class _ScheduledFacts:
    facts: LaunchFacts
    reports: int = 0
    reported_at: float = 0


class LaunchFactsSchedule:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._held: dict[str, _ScheduledFacts] = {}

    def update(self, current: Sequence[LaunchFacts]) -> None:
        unchanged = {key: held for key, held in self._held.items() if held.facts in current}
        self._held = {facts.engine_id: unchanged.get(facts.engine_id) or _ScheduledFacts(facts) for facts in current}

    def due(self) -> list[LaunchFacts]:
        """The least often sent first, so that what does not fit in one report leads the next."""
        stale = self._clock() - REFRESH_SECONDS
        due = [held for held in self._held.values() if held.reports < REPEAT_REPORTS or held.reported_at <= stale]
        return [held.facts for held in sorted(due, key=lambda held: held.reports)]

    def mark_reported(self, reported: Sequence[LaunchFacts]) -> None:
        for facts in reported:
            held = self._held[facts.engine_id]
            held.reports, held.reported_at = held.reports + 1, self._clock()
