"""Records each endpoint's state as intervals, and sums them into uptime.

Uptime follows the state and not the health checks, which a frozen engine still passes.
"""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import BigIntegerField, Sum, Value
from django.db.models.functions import Greatest, Least

from endpoints.models import Endpoint, State, UptimeInterval
from endpoints.state.status import AVAILABLE_STATES, OUTAGE_STATES
from gpulse.core import heartbeats
from gpulse.core.db.locks import exclusive
from gpulse.core.db.row_locks import lock_against_deletion
from gpulse.core.timeseries.store import to_ms

EVERY_SECONDS = 5
_MAX_STEP_MS = 30_000
_MAX_UNBROKEN_MS = 2000 * EVERY_SECONDS  # twice the job's interval, to allow for one late run
_KINDS: dict[str, str] = {
    **dict.fromkeys(AVAILABLE_STATES, "up"),
    **dict.fromkeys(OUTAGE_STATES, "down"),
    State.STARTING: "starting",
}


@dataclass(frozen=True)
class Uptime:
    range: timedelta
    up: timedelta = timedelta(0)
    down: timedelta = timedelta(0)
    starting: timedelta = timedelta(0)

    @property
    def observed(self) -> timedelta:
        return self.up + self.down

    @property
    def unknown(self) -> timedelta:
        return self.range - self.observed - self.starting

    @property
    def percent(self) -> float | None:
        """Return up / (up + down) as a percentage, rounded down so that it is never 100 after an outage."""
        return 10_000 * self.up // self.observed / 100 if self.observed else None

    @property
    def is_partial(self) -> bool:
        """Return whether up and down together cover less than 95% of the range."""
        return self.observed < 0.95 * self.range


def record_uptime() -> None:
    with exclusive("uptime") as held:
        if held and (evaluation := heartbeats.read_all().get(heartbeats.EVALUATION)):
            extend_intervals(evaluation.at, evaluation.since)


@transaction.atomic
def extend_intervals(evaluated_at: datetime, evaluated_since: datetime) -> None:
    """Extend each endpoint's newest interval to `evaluated_at`, or begin a new one if its state has changed.

    Evaluation has run without a break since `evaluated_since`. No interval spans a break in evaluation.
    """
    lock_against_deletion(Endpoint.objects.all())
    at_ms = to_ms(evaluated_at)
    recent = UptimeInterval.objects.filter(end_ms__gte=max(to_ms(evaluated_since), at_ms - _MAX_STEP_MS))
    newest = {interval.endpoint_id: interval for interval in recent.order_by("end_ms", "pk")}
    lasting, ended, begun, outages = [], [], [], {}
    for pk, state, since, outage_since in Endpoint.objects.values_list("pk", "state", "state_since", "outage_since"):
        kind, last, since_ms = _KINDS.get(state), newest.get(pk), to_ms(since)
        if outage_since and kind in ("down", "starting"):
            kind, outages[pk] = "down", to_ms(outage_since)
        if kind is None or (last and last.end_ms >= at_ms):
            continue
        # If the last interval ended well before this state began, the time between the two is unknown.
        is_unbroken = last is not None and since_ms - last.end_ms <= _MAX_UNBROKEN_MS
        if last and last.kind == kind and is_unbroken:
            lasting.append(last.pk)
        else:
            start_ms = min(max(last.end_ms, since_ms), at_ms) if last else at_ms
            begun.append(UptimeInterval(endpoint_id=pk, kind=kind, start_ms=start_ms, end_ms=at_ms))
            if last and is_unbroken:
                last.end_ms = start_ms
                ended.append(last)
    UptimeInterval.objects.filter(pk__in=lasting).update(end_ms=at_ms)
    UptimeInterval.objects.bulk_update(ended, ["end_ms"])
    UptimeInterval.objects.bulk_create(begun)
    if outages:
        _backdate(outages)


def _backdate(outages: dict[int, int]) -> None:
    """Count the time between an outage's start and its detection as down. `outages` maps endpoint id to start in ms."""
    overlapping = UptimeInterval.objects.filter(endpoint__in=list(outages), end_ms__gt=min(outages.values())).exclude(
        kind="down"
    )
    for interval in overlapping:
        if (start_ms := outages[interval.endpoint_id]) <= interval.start_ms:
            UptimeInterval.objects.filter(pk=interval.pk).update(kind="down")
        elif start_ms < interval.end_ms:
            UptimeInterval.objects.filter(pk=interval.pk).update(end_ms=start_ms)
            UptimeInterval.objects.create(
                endpoint_id=interval.endpoint_id, kind="down", start_ms=start_ms, end_ms=interval.end_ms
            )


def uptimes(now: datetime, length: timedelta, only: Endpoint | None = None) -> defaultdict[int, Uptime]:
    """Return each endpoint's uptime by id, in one query, over the `length` that ends at `now`, which may be past."""
    end_ms = to_ms(now)
    start_ms = end_ms - length // timedelta(milliseconds=1)
    intervals = (only.uptime_intervals if only else UptimeInterval.objects).filter(
        end_ms__gt=start_ms, start_ms__lt=end_ms
    )
    start, end = Value(start_ms, BigIntegerField()), Value(end_ms, BigIntegerField())
    inside = Sum(Least("end_ms", end) - Greatest("start_ms", start))
    totals: dict[int, dict[str, timedelta]] = defaultdict(dict)
    for pk, kind, total_ms in intervals.values_list("endpoint_id", "kind").annotate(total_ms=inside):
        totals[pk][kind] = timedelta(milliseconds=int(total_ms))
    return defaultdict(lambda: Uptime(length), {pk: Uptime(length, **kinds) for pk, kinds in totals.items()})
