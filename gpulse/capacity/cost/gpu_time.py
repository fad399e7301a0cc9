"""Records who holds each GPU, as GPU-milliseconds per ten-minute window.

Each sample holds the running totals of its window so far. A window's total is therefore its largest sample, and two
concurrent writers cannot double-count. The column names are a stored format, and must not change.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import chain
from typing import NamedTuple

import numpy as np
from django.utils import timezone
from numpy.typing import NDArray

from endpoints.models import Endpoint
from endpoints.snapshot import FleetSnapshot
from endpoints.snapshot_loader import load_snapshot
from fleet.models import Gpu
from gpulse.capacity.allocation.classify import classify_gpus
from gpulse.capacity.allocation.types import ClassifiedGpu, GpuHolder, GpuUse
from gpulse.capacity.figures.gpu_uses import save_gpu_uses
from gpulse.core.models import Block, Sample
from gpulse.core.timeseries import blocks, points, store
from gpulse.core.timeseries.store import to_ms
from gpulse.core.timeseries.units import AT, DAY_MS, PEAK, RAW, WINDOW_MS

SERIES = "holdings"
EVERY_SECONDS = 30
MAX_GAP_SECONDS = 4 * EVERY_SECONDS
# Each sample classifies every GPU, so a large fleet is sampled less often: the interval is EVERY_SECONDS for each
# GPUS_PER_INTERVAL GPUs.
GPUS_PER_INTERVAL = 1000
MAX_INTERVAL_SECONDS = 300
_MAX_NODES_PER_REQUEST = 25  # the most whose GPUs a request classifies itself


class Holding(NamedTuple):
    """The key under which GPU time is recorded.

    Two kinds of key have no node, and count wall-clock time instead of GPU time. A key with only an endpoint counts the
    time for which that endpoint held any GPU. The empty key counts the time for which gpulse was recording.
    """

    node: str = ""
    gpu_type: str = ""
    use: str = ""
    endpoint: str = ""
    user: str = ""
    is_held: bool = False


def record_holdings() -> None:
    record_if_due(timezone.now())


def sample_interval_seconds(now: datetime) -> int:
    gpu_count = Gpu.objects.filter(node__last_seen__gte=now - timedelta(days=1)).count()
    return min(EVERY_SECONDS * max(1, gpu_count // GPUS_PER_INTERVAL), MAX_INTERVAL_SECONDS)


def record_if_due(now: datetime) -> None:
    """Sample the holdings, unless the last sample is too recent, or the server has nothing to watch."""
    if not (Gpu.objects.exists() or Endpoint.objects.exists()):
        return
    every_seconds = sample_interval_seconds(now)
    since_ms = to_ms(now) - (every_seconds - EVERY_SECONDS // 2) * 1000
    if every_seconds == EVERY_SECONDS or not _has_sample_between(since_ms, to_ms(now)):
        record(snapshot := load_snapshot(now), every_seconds)
        snapshot.release_references()


def _has_sample_between(since_ms: int, now_ms: int) -> bool:
    """Return whether a sample exists in the time range.

    A sample dated after now was written before the clock was set back, and does not count.
    """
    if Sample.objects.filter(series=SERIES, at_ms__gt=since_ms, at_ms__lte=now_ms).exists():
        return True
    packed = blocks.load(RAW, [(SERIES, since_ms // WINDOW_MS * WINDOW_MS)])
    times = (blocks.read(data, ()).integers(AT) for data in packed.values())
    return any(((times_ms > since_ms) & (times_ms <= now_ms)).any() for times_ms in times)


def record(snapshot: FleetSnapshot, every_seconds: int = EVERY_SECONDS) -> None:
    """Add the time since the last sample to the GPUs' current holders, and store each GPU's class.

    If the last sample is too old, that time is a gap in the record and is added to nobody.
    """
    now_ms = to_ms(snapshot.now)
    window_ms = now_ms // WINDOW_MS * WINDOW_MS
    since_ms, totals = next(iter(_last_samples(now_ms, 1)), (now_ms, {}))
    # After a gap, count from now. Keep the running totals only if the last sample is in the current window.
    if _is_gap(now_ms - since_ms, every_seconds):
        since_ms, totals = now_ms, totals if since_ms >= window_ms else {}
    gpus = classify_gpus(snapshot)
    save_gpu_uses(gpus, snapshot.now)
    held = _count_holdings(gpus)
    held |= dict.fromkeys({Holding(), *(Holding(endpoint=holding.endpoint) for holding in held)}, 1)
    shares = {json.dumps(holding): share for holding, share in held.items()}
    samples = []
    if since_ms < window_ms:
        samples.append((window_ms - 1, _added(totals, shares, window_ms - since_ms)))
        since_ms, totals = window_ms, {}
    samples.append((now_ms, _added(totals, shares, now_ms - since_ms)))
    store.add(store.sample(SERIES, datetime.fromtimestamp(at_ms / 1000, UTC), values) for at_ms, values in samples)


def current_holdings(snapshot: FleetSnapshot, every_seconds: int) -> tuple[datetime, dict[Holding, float]]:
    """Return how many GPUs each holding has, and the time at which that was so.

    Classifying a large fleet is too slow for a request, so its counts are those of the last sample, if that is recent.
    """
    now_ms = to_ms(snapshot.now)
    if len(snapshot.nodes) > _MAX_NODES_PER_REQUEST and (samples := _last_samples(now_ms, 2)):
        (at_ms, totals), (before_ms, before) = samples[0], samples[-1]
        added = Counter(totals)
        if before_ms != at_ms and before_ms // WINDOW_MS == at_ms // WINDOW_MS:
            added -= Counter(before)
        if (elapsed_ms := added[json.dumps(Holding())]) and not _is_gap(now_ms - at_ms, every_seconds):
            keys = json.loads(f"[{','.join(added)}]")
            counts = {Holding(*key): ms / elapsed_ms for key, ms in zip(keys, added.values(), strict=True) if key[0]}
            return datetime.fromtimestamp(at_ms / 1000, UTC), counts
    return snapshot.now, _count_holdings(classify_gpus(snapshot))


def _count_holdings(gpus: Iterable[ClassifiedGpu]) -> dict[Holding, float]:
    counts: dict[Holding, float] = defaultdict(float)
    for classified in gpus:
        for holding, share in _shares(classified):
            counts[holding] += share
    return counts


def _is_gap(elapsed_ms: int, every_seconds: int) -> bool:
    return elapsed_ms > _max_gap_seconds(every_seconds) * 1000


def _max_gap_seconds(every_seconds: int) -> int:
    return every_seconds - EVERY_SECONDS + MAX_GAP_SECONDS


def max_sample_age(now: datetime) -> timedelta:
    """Return the age beyond which the last sample shows that recording has stopped."""
    return timedelta(seconds=_max_gap_seconds(sample_interval_seconds(now)))


def _last_samples(now_ms: int, count: int) -> list[tuple[int, dict[str, int]]]:
    """Return the time and the running totals of up to `count` of the latest samples, the newest first."""
    newest = Sample.objects.filter(series=SERIES, at_ms__lte=now_ms).order_by("-at_ms")
    table = points.table_of(newest.values_list(*points.FIELDS)[:count])
    if not table.length:
        packed = blocks.load(RAW, [(SERIES, now_ms // WINDOW_MS * WINDOW_MS - WINDOW_MS)])
        table = next(map(blocks.read, packed.values()), table)
    if not table.length:
        return []
    rows = table.take(np.argsort(-table.integers(AT))[:count]).rows()
    return [(row[AT], {name: value for name, value in row.items() if name.startswith("[")}) for row in rows]


def _added(totals: dict[str, int], shares: dict[str, float], elapsed_ms: int) -> Counter[str]:
    sums = Counter(totals)
    sums.update({name: round(share * elapsed_ms) for name, share in shares.items()})
    return sums


def _shares(classified: ClassifiedGpu) -> Iterator[tuple[Holding, float]]:
    """Yield each holding's share of the GPU. The shares add up to 1.

    MIG slices are weighted by their size. Holders that share a GPU or a slice are weighted by the memory that they
    hold.
    """
    base = Holding(classified.node.name, classified.gpu.name)
    if not classified.slots:
        if classified.use is GpuUse.UNHEALTHY:  # otherwise the node is not reporting, and nothing is recorded
            yield base._replace(use=classified.use), 1
        return
    sizes = [slot.pool.total_bytes if slot.pool else None for slot in classified.slots]
    for slot, slot_share in zip(classified.slots, _split(sizes), strict=True):
        if not slot.holders:
            yield base._replace(use=classified.use if classified.use is GpuUse.UNHEALTHY else slot.use), slot_share
        for holder, holder_share in zip(
            slot.holders, _split([holder.memory_bytes for holder in slot.holders]), strict=True
        ):
            yield _held(base, holder), slot_share * holder_share


def _held(base: Holding, holder: GpuHolder) -> Holding:
    user = "" if holder.endpoint else holder.user or ""
    return base._replace(use=holder.use, endpoint=holder.endpoint or "", user=user, is_held=True)


def _split(sizes: list[int | None]) -> list[float]:
    """Return shares in proportion to the sizes, or equal shares if any size is unknown."""
    weights = [size or 1 for size in sizes] if all(sizes) else [1] * len(sizes)
    return [weight / sum(weights) for weight in weights]


def read_holdings(start: datetime, end: datetime) -> dict[Holding, NDArray[np.float32]]:
    """Return each holding's hours in every window that overlaps the range."""
    first, length = to_ms(start) // WINDOW_MS, -(-to_ms(end) // WINDOW_MS) - to_ms(start) // WINDOW_MS
    start_ms, end_ms = first * WINDOW_MS, (first + length) * WINDOW_MS
    fresh = Sample.objects.filter(series=SERIES, at_ms__gte=start_ms, at_ms__lt=end_ms)
    # Read samples before packed blocks, so that a sample that is packed into a block between the two queries is read
    # twice rather than missed.
    newest = points.table_of(fresh.values_list(*points.FIELDS))
    days = Block.objects.filter(
        series=SERIES, step_ms=WINDOW_MS, start_ms__gte=start_ms // DAY_MS * DAY_MS, start_ms__lt=end_ms
    )
    tables = chain([(newest, "")], ((blocks.read(data), PEAK) for data in days.values_list("data", flat=True)))
    hours_by_key: dict[str, NDArray[np.float32]] = defaultdict(lambda: np.zeros(length, np.float32))
    for table, suffix in tables:
        windows = table.integers(AT) // WINDOW_MS - first
        if len(inside := np.flatnonzero((windows >= 0) & (windows < length))):
            keys = {
                row: name.removesuffix(suffix) for row, name in enumerate(table.names) if name.endswith(f"]{suffix}")
            }
            totals = (table.cells[list(keys)][:, inside] / 3_600_000).astype(np.float32)
            for key, hours in zip(keys.values(), totals, strict=True):
                np.maximum.at(hours_by_key[key], windows[inside], hours)
    return {Holding(*json.loads(key)): hours for key, hours in hours_by_key.items() if hours.any()}
