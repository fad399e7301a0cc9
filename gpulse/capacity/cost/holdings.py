"""Notes who holds each card, as GPU-milliseconds in each ten minutes of history. The column names are a stored format.

A sample holds the running totals of its window, so that the window's peak is its sum, and two writers do no harm.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import chain
from typing import NamedTuple

import numpy as np
from django.utils import timezone
from numpy.typing import NDArray

from endpoints.snapshot import FleetSnapshot, load_snapshot
from fleet.models import Gpu
from gpulse.capacity.allocation.classify import classify_gpus
from gpulse.capacity.allocation.types import ClassifiedGpu, GpuHolder, GpuUse
from gpulse.core.models import Block, Sample
from gpulse.core.runtime.outbound_priority import yielding_to_outbound
from gpulse.core.timeseries import blocks, points, store
from gpulse.core.timeseries.store import AT, DAY_MS, PEAK, RAW, WINDOW_MS, to_ms

SERIES = "holdings"
EVERY_SECONDS = 30
MAX_GAP_SECONDS = 4 * EVERY_SECONDS
# A note looks at every card, so a fleet with more cards than this is noted less often, in proportion.
GPUS_PER_INTERVAL, _MAX_INTERVAL_SECONDS = 1000, 300


class Holding(NamedTuple):
    """With no node it is a clock: of the time that its endpoint held any card, or else that gpulse was watching."""

    node: str = ""
    card: str = ""
    use: str = ""
    endpoint: str = ""
    user: str = ""
    is_held: bool = False


def record_holdings() -> None:
    record_if_due(timezone.now())


def sample_interval_seconds(now: datetime) -> int:
    cards = Gpu.objects.filter(node__last_seen__gte=now - timedelta(days=1)).count()
    return min(EVERY_SECONDS * max(1, cards // GPUS_PER_INTERVAL), _MAX_INTERVAL_SECONDS)


def record_if_due(now: datetime) -> None:
    every_seconds = sample_interval_seconds(now)
    since_ms = to_ms(now) - (every_seconds - EVERY_SECONDS // 2) * 1000
    if every_seconds == EVERY_SECONDS or not _has_sample_between(since_ms, to_ms(now)):
        record(picture := load_snapshot(now), every_seconds)
        picture.release_references()


def _has_sample_between(since_ms: int, now_ms: int) -> bool:
    """Notes dated after now do not count: they are from before the clock stepped back."""
    if Sample.objects.filter(series=SERIES, at_ms__gt=since_ms, at_ms__lte=now_ms).exists():
        return True
    packed = blocks.load(RAW, [(SERIES, since_ms // WINDOW_MS * WINDOW_MS)])
    times = (blocks.read(data, ()).integers(AT) for data in packed.values())
    return any(((times_ms > since_ms) & (times_ms <= now_ms)).any() for times_ms in times)


def record(picture: FleetSnapshot, every_seconds: int = EVERY_SECONDS) -> None:
    """The time since the last note goes to those who hold the cards now, unless it was long enough to be a gap."""
    now_ms = to_ms(picture.now)
    window_ms = now_ms // WINDOW_MS * WINDOW_MS
    since_ms, totals = _last_sample(now_ms) or (now_ms, {})
    if now_ms - since_ms > (every_seconds - EVERY_SECONDS + MAX_GAP_SECONDS) * 1000:  # the window's totals stand
        since_ms, totals = now_ms, totals if since_ms >= window_ms else {}
    held: dict[Holding, float] = defaultdict(float)
    for card in yielding_to_outbound(classify_gpus(picture)):
        for holding, share in _shares(card):
            held[holding] += share
    held |= dict.fromkeys({Holding(), *(Holding(endpoint=holding.endpoint) for holding in held)}, 1)
    shares = {json.dumps(holding): share for holding, share in held.items()}
    notes = []
    if since_ms < window_ms:
        notes.append((window_ms - 1, _added(totals, shares, window_ms - since_ms)))
        since_ms, totals = window_ms, {}
    notes.append((now_ms, _added(totals, shares, now_ms - since_ms)))
    store.add(store.sample(SERIES, datetime.fromtimestamp(at_ms / 1000, UTC), values) for at_ms, values in notes)


def _last_sample(now_ms: int) -> tuple[int, dict[str, int]] | None:
    newest = Sample.objects.filter(series=SERIES, at_ms__lte=now_ms).order_by("-at_ms")
    table = points.table_of(newest.values_list(*points.FIELDS)[:1])
    if not table.length:
        packed = blocks.load(RAW, [(SERIES, now_ms // WINDOW_MS * WINDOW_MS - WINDOW_MS)])
        table = next(map(blocks.read, packed.values()), table)
    if not table.length:
        return None
    (row,) = table.take(np.array([table.length - 1])).rows()
    return row[AT], {name: value for name, value in row.items() if name.startswith("[")}


def _added(totals: dict[str, int], shares: dict[str, float], elapsed_ms: int) -> Counter[str]:
    sums = Counter(totals)
    sums.update({name: round(share * elapsed_ms) for name, share in shares.items()})
    return sums


def _shares(card: ClassifiedGpu) -> Iterator[tuple[Holding, float]]:
    """They add up to one card: slices by their size, and those who share by the memory that they hold."""
    place = Holding(card.gpu.node.name, card.gpu.name)
    if not card.seats:
        if card.use is GpuUse.UNHEALTHY:  # a silent node is a gap
            yield place._replace(use=card.use), 1
        return
    sizes = [seat.pool.total_bytes if seat.pool else None for seat in card.seats]
    for seat, of_card in zip(card.seats, _split(sizes), strict=True):
        if not seat.holders:
            yield place._replace(use=card.use if card.use is GpuUse.UNHEALTHY else seat.use), of_card
        for holder, of_seat in zip(seat.holders, _split([one.memory_bytes for one in seat.holders]), strict=True):
            yield _held(place, holder), of_card * of_seat


def _held(place: Holding, holder: GpuHolder) -> Holding:
    user = "" if holder.endpoint else holder.user or ""
    return place._replace(use=holder.use, endpoint=holder.endpoint or "", user=user, is_held=True)


def _split(sizes: list[int | None]) -> list[float]:
    weights = [size or 1 for size in sizes] if all(sizes) else [1] * len(sizes)
    return [weight / sum(weights) for weight in weights]


def read_holdings(start: datetime, end: datetime) -> dict[Holding, NDArray[np.float32]]:
    """Hours in each window that overlaps the time between the two."""
    first, length = to_ms(start) // WINDOW_MS, -(-to_ms(end) // WINDOW_MS) - to_ms(start) // WINDOW_MS
    fresh = Sample.objects.filter(series=SERIES, at_ms__gte=first * WINDOW_MS)
    # Points before blocks: one that is packed between the two queries is then read twice, not missed.
    newest = points.table_of(fresh.values_list(*points.FIELDS))
    days = Block.objects.filter(series=SERIES, step_ms=WINDOW_MS, start_ms__gt=first * WINDOW_MS - DAY_MS)
    tables = chain([(newest, "")], ((blocks.read(data), PEAK) for data in days.values_list("data", flat=True)))
    found: dict[str, NDArray[np.float32]] = {}
    for table, suffix in tables:
        windows = (table.column(AT) // WINDOW_MS - first).astype(np.int64)
        inside = (windows >= 0) & (windows < length)
        for name, cells in zip(table.names, table.cells, strict=True):
            if name.endswith(f"]{suffix}"):
                key = name.removesuffix(suffix)
                if key not in found:
                    found[key] = np.zeros(length, np.float32)
                np.maximum.at(found[key], windows[inside], (cells[inside] / 3_600_000).astype(np.float32))
    return {Holding(*json.loads(key)): hours for key, hours in found.items() if hours.any()}
