"""`slo-burn`: an endpoint is spending an error budget so fast that someone should act now.

An outage spends the budget too. It counts here only if it was too short for its own rule to report it.
"""

from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from pydantic import BaseModel

from endpoints.latency.slo.objectives import EventCount, Objective, Source, objectives_of, summed
from endpoints.snapshot import EndpointView
from gpulse.alerts.models import Severity
from gpulse.alerts.rule_kinds import NEW_SLOWDOWN_AFTER, SEVERE_BURN, SLO_BURN
from gpulse.alerts.rule_overrides import Threshold
from gpulse.alerts.rules.base import AlertFinding, NoFinding, RuleContext, RuleVerdict, Slowdown, utc_text
from gpulse.alerts.rules.error_rate import ERRORS_FIX
from gpulse.alerts.rules.lost_replicas import endpoint_subject
from gpulse.alerts.rules.objective_windows import (
    LONGEST_WINDOW,
    MINUTE,
    RECORD_EVERY,
    CountHistory,
    RecentCounts,
    RecentTraffic,
    describe_objective,
    start_of_minute,
)
from gpulse.alerts.rules.service_level import MIN_BAD_EVENTS, MIN_REQUESTS, SLOWDOWN_FIX, is_idle_on_purpose
from gpulse.alerts.rules.short_outages import ShortOutages, updated_outages
from gpulse.common.durations import describe_duration, describe_precisely

# The threshold that holds a burn rate, and the long and short windows that must both exceed it.
_WINDOWS = (
    ("fast_burn_rate", timedelta(hours=1), timedelta(minutes=5)),
    ("slow_burn_rate", LONGEST_WINDOW, timedelta(minutes=30)),
)
_SEVERE_FOR = timedelta(seconds=115)  # two minutes, less the jitter of checks and passes
_STEP = timedelta(seconds=30)
_OUTAGES_FIX = "Read the logs of the engine and of any proxy in front of it, at the times of the outages."


class Budgets(BaseModel):
    """Rule state: an endpoint's counts over the long windows, by `RecentCounts.key`."""

    histories: dict[str, CountHistory] = {}
    due_at: datetime | None = None


class LastPage(BaseModel):
    """Rule state: when an open incident began, or was last severe."""

    at: datetime | None = None


class Increments(BaseModel):
    """Rule state: the events that each recent pass found. Minutes are too coarse to tell an overload from a burst."""

    minute: datetime | None = None
    seen: EventCount = EventCount()  # what that minute held at the last pass
    samples: list[tuple[datetime, EventCount]] = []

    def add(self, recent: RecentCounts, now: datetime, keep: timedelta) -> None:
        minute = max(recent.minutes)
        found = summed(count for start, count in recent.minutes.items() if start >= (self.minute or minute))
        if (total := found.total - self.seen.total) > 0:
            sample = EventCount(min(max(found.bad - self.seen.bad, 0), total), total)
            self.samples.append((now, sample))
        self.samples = [(at, count) for at, count in self.samples if now - at <= keep]
        self.minute, self.seen = minute, recent.minutes[minute]

    def run_over(self, share: float, max_gap: timedelta, now: datetime) -> list[tuple[datetime, EventCount]]:
        """Return the latest samples, as far back as every half minute that has events is over the share."""
        if not self.samples or not self.samples[-1][1].is_over(share):
            return []
        run: list[tuple[datetime, EventCount]] = []
        later_at = now
        for at, count in reversed(self.samples):
            step = summed(other for other_at, other in self.samples if at <= other_at < at + _STEP)
            if later_at - at > max_gap or not step.is_over(share):
                break
            run.insert(0, (at, count))
            later_at = at
        while run and not run[0][1].is_over(share):
            del run[0]
        return run


class _Burn(NamedTuple):
    recent: RecentCounts
    windows: list[tuple[timedelta, EventCount]]  # the longest first
    severe_since: datetime | None = None


class SloBurn:
    name = SLO_BURN
    waits_for_pending = False
    thresholds = {
        "fast_burn_rate": Threshold(14.4, "The burn rate over both the last hour and the last 5 minutes", least=1),
        "slow_burn_rate": Threshold(6, "The burn rate over both the last 6 hours and the last 30 minutes", least=1),
        "severe_percent": Threshold(50, "The share beyond the budget that must be bad for 2 minutes", 1, 100),
        "least_requests": Threshold(MIN_REQUESTS, "The fewest requests to compute a burn rate from", least=1),
    }

    def evaluate(self, context: RuleContext) -> dict[str, RuleVerdict]:
        open_ids = {incident.endpoint_pk for incident in context.incidents_of(self)}
        return {
            endpoint_subject(endpoint): self._verdict(endpoint, context, is_open=endpoint.row.id in open_ids)
            for endpoint in context.snapshot.endpoints
        }

    def _verdict(self, endpoint: EndpointView, context: RuleContext, *, is_open: bool) -> RuleVerdict:
        if not (objectives := objectives_of(endpoint.row.spec.objectives)):
            return NoFinding.CLEAR
        traffic = RecentTraffic(endpoint, context.now)
        budgets = self._updated_budgets(endpoint, objectives, traffic, context)
        outages = updated_outages(endpoint, context)
        if is_open:  # state that is not asked for is deleted
            context.rule_state.peek(self.name, f"{endpoint_subject(endpoint)} paged", LastPage)
        if is_idle_on_purpose(endpoint):
            return NoFinding.CLEAR
        if context.is_load_tested(endpoint):
            return NoFinding.CANNOT_TELL
        counts = [traffic.counts(objective) for objective in objectives if is_open or traffic.may_miss(objective)]
        burns = [self._severe_burn(endpoint, recent, traffic.waiting, context) for recent in counts]
        burns += [self._sustained_burn(endpoint, recent, budgets, context) for recent in counts]
        if burn := next(filter(None, burns), None):
            burning = _burn_finding(endpoint, burn, must_resend=self._is_news(endpoint, burn, context))
            return traffic.attributed(burning, burn.recent.objective)
        if finding := self._outage_burn(endpoint, objectives, outages, context):
            return finding
        return NoFinding.CLEAR if all(map(traffic.shows_recovery, counts)) else NoFinding.CANNOT_TELL

    def _updated_budgets(
        self, endpoint: EndpointView, objectives: list[Objective], traffic: RecentTraffic, context: RuleContext
    ) -> Budgets:
        """Return the endpoint's long windows, after adding the latest minutes to them once every few minutes."""
        now, subject = context.now, endpoint_subject(endpoint)
        budgets = context.rule_state.peek(self.name, subject, Budgets)
        is_due = budgets.due_at is None or not timedelta(0) < budgets.due_at - now <= RECORD_EVERY
        if not is_due:
            return budgets
        budgets = context.rule_state.recall(self.name, subject, Budgets)
        counts = {recent.key: recent for recent in map(traffic.counts, objectives)}
        for key in counts.keys() | budgets.histories.keys():
            recent = None if context.is_load_tested(endpoint) else counts.get(key)
            history = budgets.histories.setdefault(key, CountHistory())
            history.record(recent.minutes if recent else {}, now)
            if not history.slices and key not in counts:
                del budgets.histories[key]
        budgets.due_at = start_of_minute(now) + RECORD_EVERY
        return budgets

    def _limit(self, name: str, endpoint: EndpointView, context: RuleContext) -> float:
        return context.limit(self, name, endpoint=endpoint.row.name) or 0

    def _severe_share(self, endpoint: EndpointView, objective: Objective, context: RuleContext) -> float:
        allowed = objective.allowed_share
        return allowed + (1 - allowed) * self._limit("severe_percent", endpoint, context) / 100

    def _sustained_share(
        self, threshold: str, endpoint: EndpointView, objective: Objective, context: RuleContext
    ) -> float:
        """Return the bad share at a burn rate. It is capped, since at a low target it would be over 100%."""
        allowed = objective.allowed_share
        return min(self._limit(threshold, endpoint, context) * allowed, (1 + allowed) / 2)

    def _severe_burn(
        self, endpoint: EndpointView, recent: RecentCounts, waiting: float, context: RuleContext
    ) -> _Burn | None:
        """Return a burn in which most events have been bad for two minutes, however good the hours before it were."""
        now, share = context.now, self._severe_share(endpoint, recent.objective, context)
        subject = f"{endpoint_subject(endpoint)} {recent.key}"
        if not recent.minutes:
            return None
        latest = recent.minutes[max(recent.minutes)]
        is_suspect = latest.is_over(recent.objective.allowed_share) or (latest.bad > 0 and waiting > 0)
        if not (is_suspect or context.rule_state.peek(self.name, subject, Increments).samples):
            return None
        timing = endpoint.timing
        max_gap = max(MINUTE, 2 * (timing.interval if recent.source is Source.SERVED else timing.probe_interval))
        increments = context.rule_state.recall(self.name, subject, Increments)
        increments.add(recent, now, _SEVERE_FOR + 2 * max_gap)
        # While requests wait, a time in which none ends does not interrupt the overload.
        run = increments.run_over(share, 2 * max_gap if waiting else max_gap, now)
        if not (is_suspect or any(count.is_over(share) for _, count in increments.samples)):
            increments.minute, increments.seen, increments.samples = None, EventCount(), []
        if not run or run[-1][0] - run[0][0] < _SEVERE_FOR:
            return None
        count = summed(count for _, count in run)
        least = self._limit("least_requests", endpoint, context) - waiting
        if count.bad < MIN_BAD_EVENTS or not recent.has_enough(count, least):
            return None
        return _Burn(recent, [(now - run[0][0], count)], run[0][0])

    def _sustained_burn(
        self, endpoint: EndpointView, recent: RecentCounts, budgets: Budgets, context: RuleContext
    ) -> _Burn | None:
        if not (recent.goes_on and recent.is_lasting):
            return None
        history, objective = budgets.histories.get(recent.key, CountHistory()), recent.objective
        for threshold, *lengths in _WINDOWS:
            share = self._sustained_share(threshold, endpoint, objective, context)
            windows = [(length, history.count(recent, context.now, length)) for length in lengths]
            longest = windows[0][1]
            has_enough = recent.has_enough(longest, self._limit("least_requests", endpoint, context))
            if has_enough and longest.bad >= MIN_BAD_EVENTS and all(count.is_over(share) for _, count in windows):
                return _Burn(recent, windows)
        return None

    def _outage_burn(
        self, endpoint: EndpointView, objectives: list[Objective], outages: ShortOutages, context: RuleContext
    ) -> AlertFinding | None:
        """Return a finding if several short outages together burn the strictest objective's budget."""
        if len(outages.ended) < MIN_BAD_EVENTS:
            return None
        now, objective = context.now, max(objectives, key=lambda objective: objective.target_percent)
        for threshold, long, short in _WINDOWS:
            share = self._sustained_share(threshold, endpoint, objective, context)
            is_burning = all(outages.downtime(now, window).is_over(share) for window in (long, short))
            if is_burning and (count := outages.count(now, long)) >= MIN_BAD_EVENTS:
                downtime = outages.downtime(now, long)
                down, watched = (describe_precisely(timedelta(seconds=seconds)) for seconds in downtime)
                evidence = [
                    f"It was stuck or down {count} times in the last {watched}, for {down} in all.",
                    f"None lasted long enough for an incident. The last began at {utc_text(outages.ended[-1][0])}.",
                ]
                return _finding(endpoint, objective, downtime, "short-outages", evidence, _OUTAGES_FIX)
        return None

    def _is_news(self, endpoint: EndpointView, burn: _Burn, context: RuleContext) -> bool:
        """Return whether a severe burn has begun long after the open incident did."""
        last = context.rule_state.recall(self.name, f"{endpoint_subject(endpoint)} paged", LastPage)
        is_news = burn.severe_since is not None and last.at is not None and context.now - last.at > NEW_SLOWDOWN_AFTER
        if last.at is None or burn.severe_since:
            last.at = start_of_minute(context.now)
        return is_news


def _burn_finding(endpoint: EndpointView, burn: _Burn, *, must_resend: bool) -> AlertFinding:
    recent, objective = burn.recent, burn.recent.objective
    allowed = objective.allowed_share
    evidence = [
        f"In the last {describe_duration(length)}, {recent.describe(count)}"
        + (f": a burn rate of {count.bad_share / allowed:.1f}." if allowed else ".")
        for length, count in burn.windows
    ]
    cause = SEVERE_BURN if burn.severe_since else "sustained-burn"
    fix = SLOWDOWN_FIX if objective.latency else ERRORS_FIX
    return replace(
        _finding(endpoint, objective, burn.windows[-1][1], cause, evidence, fix),
        since=burn.severe_since,
        must_resend=must_resend,
        slowdown=Slowdown(objective.latency) if objective.latency else None,
    )


def _finding(
    endpoint: EndpointView, objective: Objective, count: EventCount, cause: str, evidence: list[str], fix: str
) -> AlertFinding:
    name, allowed = endpoint.row.name, objective.allowed_share
    return AlertFinding(
        cause=cause,
        severity=Severity.WARNING,
        summary=f"{name} is burning the error budget of its SLO: {describe_objective(objective)}",
        evidence=[*evidence, f"The SLO allows {100 * allowed:g}%."],
        fix=fix,
        figures={
            "burn_rate": round(count.bad_share / allowed, 1) if allowed else None,
            "good_percent": round(100 * (1 - count.bad_share), 1),
            "target_percent": objective.target_percent,
        },
        endpoint=name,
    )
