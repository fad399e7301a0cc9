"""Decides which reports carry an engine's `LaunchFacts`: its model config, weight size and start-up lines.

Facts are sent in a few reports after they change, in case one report is lost, and then periodically.
"""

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
        self._scheduled: dict[str, _ScheduledFacts] = {}

    def update(self, current: Sequence[LaunchFacts]) -> None:
        unchanged = {key: entry for key, entry in self._scheduled.items() if entry.facts in current}
        self._scheduled = {
            facts.engine_id: unchanged.get(facts.engine_id) or _ScheduledFacts(facts) for facts in current
        }

    def due(self) -> list[LaunchFacts]:
        """Return the facts to report, least often sent first.

        With this order, facts that do not fit in one report come first in the next.
        """
        stale = self._clock() - REFRESH_SECONDS
        due = [
            entry for entry in self._scheduled.values() if entry.reports < REPEAT_REPORTS or entry.reported_at <= stale
        ]
        return [entry.facts for entry in sorted(due, key=lambda entry: entry.reports)]

    def mark_reported(self, reported: Sequence[LaunchFacts]) -> None:
        for facts in reported:
            entry = self._scheduled[facts.engine_id]
            entry.reports, entry.reported_at = entry.reports + 1, self._clock()
