"""Counts the events that miss an objective, minute by minute, for the rules `latency` and `slo-burn`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property

from pydantic import BaseModel

from endpoints.latency.prefill import steps_with_prefill, with_prefill
from endpoints.latency.recent import WINDOW, recent_minutes
from endpoints.latency.served import ServedTraffic
from endpoints.latency.slo.objectives import EventCount, Objective, Source, summed
from endpoints.snapshot import EndpointView, ReplicaView
from gpulse.alerts.rules.base import AlertFinding
from gpulse.alerts.rules.service_level import LATENCY_NAMES, MIN_PROBES, serving_replicas, with_prefill_fix
from gpulse.common.durations import describe_ms

MINUTE = timedelta(minutes=1)
LONGEST_WINDOW = timedelta(hours=6)
_SLICE_MINUTES = 10
RECORD_EVERY = 3 * MINUTE  # less than WINDOW, so that no minute leaves the window before it is recorded
_MIN_BAD_MINUTES = 3
_LASTING = 3 * MINUTE  # from the first bad minute's start to the last one's, which a two-minute burst cannot span
_QUIET = 2 * MINUTE
_MIN_MINUTES_TO_RECOVER = 3
_CLEARLY_BETTER = 6  # see EventCount.surprise
# One request's tokens are slow together, so this many tokens are no better evidence than one request.
_TOKENS_A_REQUEST = 50


@dataclass(frozen=True, slots=True)
class RecentCounts:
    """An objective's events in the last five minutes, or in the last few probes if those took longer."""

    objective: Objective
    source: Source
    minutes: dict[datetime, EventCount]  # by the minute's start, oldest first
    events_a_request: float = 1

    @property
    def key(self) -> str:
        """Return what is being counted. Counts under different keys cannot be added up."""
        return f"{self.objective.name} {self.objective.threshold_seconds:g} {self.source}"

    @property
    def count(self) -> EventCount:
        return summed(self.minutes.values())

    @property
    def goes_on(self) -> bool:
        """Return whether either of the two latest minutes is over the budget."""
        return any(count.is_over(self.objective.allowed_share) for count in list(self.minutes.values())[-2:])

    @property
    def is_lasting(self) -> bool:
        bad = [minute for minute, count in self.minutes.items() if count.is_over(self.objective.allowed_share)]
        return len(bad) >= _MIN_BAD_MINUTES and bad[-1] - bad[0] >= _LASTING

    def as_requests(self, count: EventCount) -> EventCount:
        return EventCount(count.bad / self.events_a_request, count.total / self.events_a_request)

    def has_enough(self, count: EventCount, least_requests: float) -> bool:
        least = min(least_requests, MIN_PROBES) if self.source is Source.PROBES else least_requests
        return self.as_requests(count).total >= least

    def has_recovered(self, waiting: float) -> bool:
        """Return whether the whole window is within the budget, or its end is clearly so, or its users have left."""
        allowed, counts = self.objective.allowed_share, list(self.minutes.values())
        if not self.count.total:
            return len(counts) > _MIN_BAD_MINUTES and not waiting
        if not self.count.is_over(allowed):
            return True
        latest, earlier = summed(counts[-2:]), summed(counts[:-2])
        if not latest.total:
            last_event_at = max(minute for minute, count in self.minutes.items() if count.total)
            return max(self.minutes) - last_event_at > _QUIET and not waiting
        return not latest.is_over(allowed) and self.as_requests(latest).surprise(earlier.bad_share) >= _CLEARLY_BETTER

    def describe(self, count: EventCount) -> str:
        """Say how many events missed the objective, as in "12.0% of 250 requests had a TTFT over 500 ms"."""
        objective = self.objective
        events = "generation probes" if self.source is Source.PROBES else "requests"
        if objective.name == "itl" and self.events_a_request > 1:
            events = "tokens"
        missed = "failed"
        if objective.latency:
            article = "a" if objective.name == "ttft" else "an"
            missed = f"had {article} {objective.name.upper()} over {describe_ms(1000 * objective.threshold_seconds)}"
        return f"{count.bad_share:.1%} of {count.total:,.0f} {events} {missed}"


class CountHistory(BaseModel):
    """Rule state: the counts of finished minutes for up to `LONGEST_WINDOW`, in ten-minute slices."""

    until: datetime | None = None  # the minutes before this one are in the slices
    slices: list[tuple[datetime, float, float]] = []  # start, bad, total

    def is_due(self, now: datetime) -> bool:
        return self.until is None or now - self.until >= RECORD_EVERY

    def record(self, minutes: Mapping[datetime, EventCount], now: datetime) -> None:
        slices = {start: EventCount(bad, total) for start, bad, total in self.slices if now - start <= LONGEST_WINDOW}
        current = start_of_minute(now)
        for minute, count in self._unrecorded(minutes):
            if minute < current and count.total:
                start = minute - (minute.minute % _SLICE_MINUTES) * MINUTE
                slices[start] = summed([slices.get(start, EventCount()), count])
        self.until = current
        self.slices = [(start, round(count.bad, 1), round(count.total, 1)) for start, count in slices.items()]

    def count(self, recent: RecentCounts, now: datetime, window: timedelta = LONGEST_WINDOW) -> EventCount:
        """Return the events of the window that ends now. Its start is rounded to the nearest slice."""
        if window <= WINDOW:
            return recent.count
        oldest = now - window - _SLICE_MINUTES / 2 * MINUTE
        recorded = (EventCount(bad, total) for start, bad, total in self.slices if start >= oldest)
        return summed([*recorded, *(count for _, count in self._unrecorded(recent.minutes))])

    def _unrecorded(self, minutes: Mapping[datetime, EventCount]) -> list[tuple[datetime, EventCount]]:
        return [(minute, count) for minute, count in minutes.items() if not self.until or minute >= self.until]


class RecentTraffic:
    """The last five minutes of an endpoint's serving replicas."""

    def __init__(self, endpoint: EndpointView, now: datetime, replicas: Sequence[ReplicaView] = ()) -> None:
        self._now = now
        self.prefill = [] if replicas else endpoint.added_prefill
        self.replicas: Sequence[ReplicaView] = replicas or serving_replicas(endpoint)
        readable = (replica.observation for replica in self.replicas if replica.observation.current_metrics)
        self.replica_minutes = [item for observation in readable for item in recent_minutes(observation, now).items()]
        self._probe_window = max(WINDOW, MIN_PROBES * endpoint.timing.probe_interval)

    @property
    def total(self) -> ServedTraffic:
        return ServedTraffic.across_replicas([traffic for _, traffic in self.replica_minutes])

    @property
    def by_minute(self) -> dict[datetime, ServedTraffic]:
        return _by_minute(self.replica_minutes)

    @cached_property
    def _prefill_minutes(self) -> dict[datetime, ServedTraffic]:
        minutes = (recent_minutes(replica.observation, self._now) for replica in self.prefill)
        return _by_minute([item for of_replica in minutes for item in of_replica.items()])

    @cached_property
    def _minutes_with_prefill(self) -> list[tuple[datetime, ServedTraffic]]:
        decode = self.by_minute
        prefill = [self._prefill_minutes.get(minute) or ServedTraffic() for minute in decode]
        return list(zip(decode, steps_with_prefill(list(decode.values()), prefill), strict=True))

    def _minutes_of(self, objective: Objective) -> list[tuple[datetime, ServedTraffic]]:
        return self._minutes_with_prefill if self.prefill and objective.name == "ttft" else self.replica_minutes

    @property
    def _prefill_total(self) -> ServedTraffic:
        return ServedTraffic.across_time(list(self._prefill_minutes.values()))

    @property
    def total_with_prefill(self) -> ServedTraffic:
        return with_prefill(self.total, self._prefill_total)

    @property
    def waiting(self) -> float:
        prefill = (replica for replica in self.prefill if not replica.row.retired_at)
        readings = (replica.observation.current_metrics for replica in (*self.replicas, *prefill))
        return sum(metrics.total("waiting") or 0 for metrics in readings if metrics)

    @property
    def is_too_short(self) -> bool:
        """Return whether the metrics were read for too little of the window to show a recovery, as after an upgrade."""
        has_metrics = any(replica.observation.current_metrics for replica in self.replicas)
        return has_metrics and len({minute for minute, _ in self.replica_minutes}) < _MIN_MINUTES_TO_RECOVER

    def attributed(self, finding: AlertFinding, objective: Objective) -> AlertFinding:
        """Return a finding about the objective, with the roles' parts in it if prefill's TTFT was added."""
        if not (self.prefill and objective.name == "ttft" and self._prefill_total.distribution("ttft").count):
            return finding
        roles = {"prefill": self._prefill_total, "decode": self.total}
        means = {role: traffic.distribution("ttft").mean for role, traffic in roles.items()}
        parts = [f"{describe_ms(1000 * mean)} at {role}" for role, mean in means.items() if mean is not None]
        evidence = [*finding.evidence, f"TTFT is estimated from both roles. Its mean is {' plus '.join(parts)}."]
        prefill, decode = (
            (objective.cautious_count(traffic).bad, traffic.distribution("ttft").sum) for traffic in roles.values()
        )
        finding = replace(finding, evidence=evidence)
        return with_prefill_fix(finding) if prefill > decode else finding

    def shows_recovery(self, recent: RecentCounts) -> bool:
        return recent.has_recovered(self.waiting) and not self.is_too_short

    def may_miss(self, objective: Objective) -> bool:
        """Return whether anything has missed the objective lately. This is far cheaper than `counts`."""
        since = start_of_minute(self._now) - MINUTE
        minutes = self._minutes_of(objective)
        if any(objective.cautious_count(traffic).bad for minute, traffic in minutes if minute >= since):
            return True
        probes = (probe for replica in self.replicas for probe in replica.observation.probes[-2:])
        return any(objective.probe_count(probe.result).bad for probe in probes)

    def counts(self, objective: Objective) -> RecentCounts:
        """Count users' requests or, if the engine has counted none, the generation probes."""
        served = self.served(objective)
        if served.count.total:
            return served
        probed = self.probed(objective)
        return probed if probed.count.total else served

    def served(self, objective: Objective) -> RecentCounts:
        minutes: dict[datetime, list[EventCount]] = defaultdict(list)
        for minute, traffic in self._minutes_of(objective):
            minutes[minute].append(objective.cautious_count(traffic))
        counts = {minute: summed(minutes[minute]) for minute in sorted(minutes)}
        events_a_request = 1.0
        if objective.name == "itl" and (tokens := summed(counts.values()).total):
            requests = sum(traffic.distribution("ttft").count for _, traffic in self.replica_minutes)
            events_a_request = min(max(tokens / max(requests, 1), 1), _TOKENS_A_REQUEST)
        return RecentCounts(objective, Source.SERVED, counts, events_a_request)

    def probed(self, objective: Objective) -> RecentCounts:
        minutes: dict[datetime, list[EventCount]] = defaultdict(list)
        for replica in self.replicas:
            for probe in replica.observation.probes:
                if self._now - probe.at < self._probe_window:
                    minutes[start_of_minute(probe.at)].append(objective.probe_count(probe.result))
        return RecentCounts(objective, Source.PROBES, {minute: summed(minutes[minute]) for minute in sorted(minutes)})


def _by_minute(replica_minutes: Sequence[tuple[datetime, ServedTraffic]]) -> dict[datetime, ServedTraffic]:
    minutes: dict[datetime, list[ServedTraffic]] = defaultdict(list)
    for minute, traffic in replica_minutes:
        minutes[minute].append(traffic)
    return {minute: ServedTraffic.across_replicas(minutes[minute]) for minute in sorted(minutes)}


def start_of_minute(at: datetime) -> datetime:
    return at.replace(second=0, microsecond=0)


def describe_objective(objective: Objective) -> str:
    """Return an objective as in "p95 time to first token (TTFT) within 500 ms"."""
    if objective.latency is None:
        return f"at most {100 * objective.allowed_share:g}% errors"
    threshold = describe_ms(1000 * objective.threshold_seconds)
    return f"p{objective.target_percent:g} {LATENCY_NAMES[objective.latency]} within {threshold}"
