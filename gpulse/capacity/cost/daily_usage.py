"""Gives the fleet's usage over a range. Precomputed days are used as far as they go, and the rest is computed.

Each day is stored twice: by the window, and in sums of six hours, which are all that a long range needs of most days.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta

from django.db.models import Max, Min

from endpoints.history_import.store import ImportVersions
from endpoints.snapshot import FleetSnapshot
from endpoints.snapshot_loader import retired_since
from gpulse.capacity import precomputed
from gpulse.capacity.benchmarks.queries import benchmark_periods
from gpulse.capacity.cost.gpu_time import MAX_INTERVAL_SECONDS
from gpulse.capacity.cost.usage import Usage, UsageKey, add_up, compute_usage
from gpulse.capacity.load import Values
from gpulse.capacity.models import PrecomputedResult
from gpulse.core.models import Block
from gpulse.core.timeseries.store import to_ms
from gpulse.core.timeseries.units import DAY_MS, WINDOW_MS

_KEY_PREFIX = "usage:"
_LONG_STEP_MS = DAY_MS // 4
_DAYS_PER_BATCH = 7
# The next sample of the holdings completes a window, so a window is stored only this long after its end.
_SETTLING = timedelta(seconds=MAX_INTERVAL_SECONDS + 60)
# History can arrive late, so a finished day is computed again each time that its age has grown by this factor.
_BACKOFF = 12
_MAX_LAG = timedelta(minutes=20)  # a longer one means that the job has stopped


def usage_between(
    snapshot: FleetSnapshot, start: datetime, end: datetime, period_seconds: int
) -> dict[UsageKey, Values]:
    """Return the usage in each period. `start` must be the start of a window, and `end` the end of one, or now."""
    start_ms, end_ms, period_ms = to_ms(start), to_ms(end), 1000 * period_seconds
    return add_up(_parts(snapshot, start_ms, end_ms, period_ms), start_ms, end_ms, period_ms)


def precomputed_until(now: datetime) -> datetime | None:
    """Return the end of the newest stored window, or None if there is no recent one, as in a small fleet."""
    results = PrecomputedResult.objects.filter(key__startswith=_KEY_PREFIX, computed_at__lte=now)
    computed_at = results.aggregate(newest=Max("computed_at"))["newest"]
    until = _moment(_settled_until_ms(computed_at)) if computed_at else None
    return until if until and now - until <= _MAX_LAG else None


def _parts(snapshot: FleetSnapshot, start_ms: int, end_ms: int, period_ms: int) -> Iterator[Usage]:
    """Yield tables of usage that cover the range once."""
    days = range(max(start_ms // DAY_MS * DAY_MS, _days_with_history(snapshot.now).start), end_ms, DAY_MS)
    input_hashes, keys = _input_hashes(snapshot, days), {}
    for day_ms in days:
        is_whole = start_ms <= day_ms <= end_ms - DAY_MS
        keys[day_ms] = _key(day_ms, _LONG_STEP_MS if is_whole and period_ms >= _LONG_STEP_MS else WINDOW_MS)
    stored = precomputed.load({keys[day_ms]: input_hashes[day_ms] for day_ms in days}, snapshot.now)
    covered_ms = max(start_ms, days.start)
    for day_ms in days:
        if result := stored.get(keys[day_ms]):
            until_ms = min(day_ms + DAY_MS, _settled_until_ms(result.computed_at))
            if until_ms > covered_ms:
                yield from _computed(snapshot, covered_ms, day_ms)
                yield Usage.decode(result.data).between(start_ms, end_ms)
                covered_ms = until_ms
    yield from _computed(snapshot, covered_ms, end_ms)


def _computed(snapshot: FleetSnapshot, start_ms: int, end_ms: int) -> Iterator[Usage]:
    """Compute the usage in the range, a few days at a time to limit the memory that it takes."""
    if start_ms >= end_ms:
        return
    rows = [*retired_since(_moment(start_ms)), *(view.row for view in snapshot.endpoints)]
    endpoints, batch_ms = list({row.pk: row for row in rows}.values()), _DAYS_PER_BATCH * DAY_MS
    for time_ms in range(start_ms, end_ms, batch_ms):
        yield compute_usage(endpoints, _moment(time_ms), _moment(min(time_ms + batch_ms, end_ms)))


def refresh_steps(snapshot: FleetSnapshot) -> Iterator[None]:
    """Compute the days that are missing or due, the newest first, yielding after each batch."""
    now, days = snapshot.now, _days_with_history(snapshot.now)
    precomputed.delete_others(_KEY_PREFIX, [_key(day, step) for day in days for step in (WINDOW_MS, _LONG_STEP_MS)])
    input_hashes = _input_hashes(snapshot, days)
    stored = precomputed.load({_key(day, WINDOW_MS): input_hashes[day] for day in days}, now, with_data=False)
    for batch in _batches([day_ms for day_ms in days if _is_due(day_ms, stored.get(_key(day_ms, WINDOW_MS)), now)]):
        _compute_and_save(snapshot, batch, input_hashes)
        yield


def _is_due(day_ms: int, result: PrecomputedResult | None, now: datetime) -> bool:
    if result is None:
        return True
    age_then_ms, age_now_ms = (_settled_until_ms(time) - day_ms - DAY_MS for time in (result.computed_at, now))
    if age_then_ms < 0:  # the day was not over
        return age_now_ms > age_then_ms
    return age_now_ms >= _BACKOFF * (age_then_ms + WINDOW_MS)


def _compute_and_save(snapshot: FleetSnapshot, days: Sequence[int], input_hashes: Mapping[int, str]) -> None:
    """Compute and store a batch of consecutive days, in one reading of history."""
    [usage] = _computed(snapshot, min(days), min(max(days) + DAY_MS, _settled_until_ms(snapshot.now)))
    results = []
    for day_ms in days:
        windows = usage.between(day_ms, day_ms + DAY_MS)
        for table in (windows, windows.summed(_LONG_STEP_MS)):
            key = _key(day_ms, table.step_ms)
            results.append(PrecomputedResult(key, input_hashes[day_ms], snapshot.now, table.encode()))
    precomputed.save(results)


def _days_with_history(now: datetime) -> range:
    """Return the start of each day from that of the oldest rollup to that of the newest settled window."""
    until_ms = _settled_until_ms(now)
    oldest_ms = Block.objects.filter(step_ms=WINDOW_MS).aggregate(oldest=Min("start_ms"))["oldest"]
    # A new server's history may not be packed into rollups yet.
    return range(min(oldest_ms or until_ms, until_ms - DAY_MS) // DAY_MS * DAY_MS, until_ms, DAY_MS)


def _input_hashes(snapshot: FleetSnapshot, days: Sequence[int]) -> dict[int, str]:
    """Hash what can change each day's usage afterwards: the history that was imported, and the benchmarks that ran."""
    if not days:
        return {}
    imports, benchmarks = ImportVersions.load(), defaultdict(list)
    for pk, periods in benchmark_periods([view.row for view in snapshot.endpoints], _moment(days[0])).items():
        for began, ended in periods:
            began_ms, ended_ms = to_ms(began), to_ms(ended or snapshot.now)
            for day_ms in days[bisect(days, began_ms - DAY_MS) : bisect(days, ended_ms)]:
                benchmarks[day_ms].append((pk, began_ms, ended_ms if ended else 0))
    return {day_ms: precomputed.hash_inputs(imports.of_day(day_ms), sorted(benchmarks[day_ms])) for day_ms in days}


def _batches(days: Sequence[int]) -> list[list[int]]:
    """Split the days into short runs of consecutive days, the newest first."""
    batches: list[list[int]] = []
    for day_ms in reversed(days):
        if batches and batches[-1][-1] == day_ms + DAY_MS and len(batches[-1]) < _DAYS_PER_BATCH:
            batches[-1].append(day_ms)
        else:
            batches.append([day_ms])
    return batches


def _settled_until_ms(now: datetime) -> int:
    return to_ms(now - _SETTLING) // WINDOW_MS * WINDOW_MS


def _key(day_ms: int, step_ms: int) -> str:
    return f"{_KEY_PREFIX}{day_ms}:{step_ms}"


def _moment(time_ms: int) -> datetime:
    return datetime.fromtimestamp(time_ms / 1000, UTC)
