"""Computes usage: the GPU-hours and tokens of each ten-minute window, before prices and labels are applied."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from itertools import compress, count
from typing import NamedTuple

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from endpoints.models import Endpoint
from gpulse.capacity.allocation.types import GpuUse
from gpulse.capacity.cost.gpu_time import MAX_GAP_SECONDS, Holding, read_holdings
from gpulse.capacity.load import LoadHistory, Values, iter_window_loads
from gpulse.core.timeseries.store import to_ms
from gpulse.core.timeseries.units import WINDOW_MS

Hours = NDArray[np.floating]
_HOUR_MS = 3_600_000


class Measure(StrEnum):
    HOURS = "hours"
    METERED_HOURS = "metered"  # the hours of those windows in which the endpoint's tokens are known
    PROMPT_TOKENS = "prompt"
    OUTPUT_TOKENS = "output"


class UsageBasis(StrEnum):
    """How hours are known, which also decides their unit."""

    RECORDED = "recorded"  # GPU-hours, from the record of who held each GPU
    REPLICAS = "replicas"  # replica-hours, from the history of windows with no such record
    ENDPOINT = "endpoint"  # endpoint-hours, likewise, where imported history has no count of replicas
    WORKERS = "workers"  # worker-hours that RunPod billed


class UsageKey(NamedTuple):
    measure: str  # a Measure
    basis: str  # a UsageBasis
    holding: Holding  # only recorded usage has a node or an endpoint's name, and only hours have a use
    endpoint_id: int | None = None  # None for recorded hours, which do not depend on an endpoint's history
    is_partial: bool = False  # some of the replicas that were up had no token counts


@dataclass(frozen=True)
class Usage:
    """A table of usage, with a row for each key and a column for each step of time."""

    start_ms: int
    step_ms: int
    keys: list[str]  # each a UsageKey as JSON
    cells: Values

    @property
    def end_ms(self) -> int:
        return self.start_ms + self.step_ms * int(self.cells.shape[1])

    def between(self, start_ms: int, end_ms: int) -> "Usage":
        """Return the steps in this range, whose ends must not be inside a step."""
        first, last = (max(0, (time_ms - self.start_ms) // self.step_ms) for time_ms in (start_ms, end_ms))
        return Usage(self.start_ms + first * self.step_ms, self.step_ms, self.keys, self.cells[:, first:last])

    def summed(self, step_ms: int) -> "Usage":
        """Return the sums over longer steps, which start at multiples of their length."""
        steps = np.arange(self.start_ms, self.end_ms, self.step_ms) // step_ms
        cells = np.add.reduceat(self.cells, np.flatnonzero(np.diff(steps, prepend=-1)), axis=1)
        return Usage(self.start_ms // step_ms * step_ms, step_ms, self.keys, cells)

    def encode(self) -> bytes:
        """Encode the rows that are not all zero, as lines of JSON, an empty line and then the cells."""
        used = np.flatnonzero(self.cells.any(axis=1))
        lines = [json.dumps([self.start_ms, self.step_ms, self.cells.shape[1]]), *(self.keys[row] for row in used)]
        return isal_zlib.compress("\n".join([*lines, "\n"]).encode() + self.cells[used].astype("<f8").tobytes())

    @classmethod
    def decode(cls, data: bytes | memoryview) -> "Usage":
        text, _, cells = isal_zlib.decompress(data).partition(b"\n\n")
        header, *keys = text.decode().split("\n")
        start_ms, step_ms, length = json.loads(header)
        return cls(start_ms, step_ms, keys, np.frombuffer(cells, "<f8").reshape(len(keys), length))


def add_up(parts: Iterable[Usage], start_ms: int, end_ms: int, period_ms: int) -> dict[UsageKey, Values]:
    """Return each key's sum in every period that overlaps the range. The parts must be inside the range."""
    first, rows = start_ms // period_ms, defaultdict[str, int](count().__next__)
    sums = [(list(map(rows.__getitem__, part.keys)), part.summed(period_ms)) for part in parts]
    cells = np.zeros((len(rows), -(-end_ms // period_ms) - first))
    for numbers, part in sums:
        cells[numbers, part.start_ms // period_ms - first : part.end_ms // period_ms - first] += part.cells
    keys = json.loads(f"[{','.join(rows)}]")
    return {
        UsageKey(measure, basis, Holding(*holding), *rest): row
        for (measure, basis, holding, *rest), row in compress(zip(keys, cells, strict=True), np.any(cells, axis=1))
    }


def compute_usage(endpoints: Sequence[Endpoint], start: datetime, end: datetime) -> Usage:
    """Return the usage from `start`, which must be the start of a window. The last window may be incomplete.

    A window's usage does not depend on the range, so the usage of a range is the sum of that of its parts.
    """
    starts_ms = np.arange(to_ms(start), to_ms(end), WINDOW_MS)
    window_hours = np.minimum(to_ms(end) - starts_ms, WINDOW_MS) / _HOUR_MS
    holdings, zeros = read_holdings(start, end), np.zeros(len(starts_ms))
    watched = holdings.get(Holding(), zeros)
    # Estimate the windows with no sample, except a newest window so short that its first sample may still come.
    unrecorded = np.where((watched == 0) & (window_hours * 3600 > MAX_GAP_SECONDS), window_hours, 0)
    rows: dict[UsageKey, Hours] = {UsageKey(Measure.HOURS, UsageBasis.RECORDED, Holding()): watched}
    by_endpoint: dict[str, dict[Holding, Hours]] = defaultdict(dict)
    for holding, hours in holdings.items():
        if holding.node:
            rows[UsageKey(Measure.HOURS, UsageBasis.RECORDED, holding)] = by_endpoint[holding.endpoint][holding] = hours
    for endpoint, load in iter_window_loads(endpoints, start, end):
        if endpoint.spec.runpod:
            sources = [_billed_workers(load, np.where(watched > 0, watched, window_hours))]
        else:
            held = holdings.get(Holding(endpoint=endpoint.name), zeros)
            sources = [_Source(UsageBasis.RECORDED, by_endpoint[endpoint.name], held), *_estimates(load, unrecorded)]
        for source in sources:
            rows.update(_rows_of(source, endpoint, load))
    return Usage(to_ms(start), WINDOW_MS, list(map(json.dumps, rows)), np.array([*rows.values()], np.float64))


class _Source(NamedTuple):
    """The hours of one endpoint on one basis."""

    basis: UsageBasis
    hours: Mapping[Holding, Hours]
    clock_hours: Hours  # the wall-clock time that those hours cover


def _rows_of(source: _Source, endpoint: Endpoint, load: LoadHistory) -> Iterator[tuple[UsageKey, Hours]]:
    def key(measure: Measure, holding: Holding, is_partial: bool = False) -> UsageKey:
        return UsageKey(measure, source.basis, holding, endpoint.pk, is_partial)

    is_recorded = source.basis is UsageBasis.RECORDED
    if not is_recorded:
        yield from ((key(Measure.HOURS, holding), hours) for holding, hours in source.hours.items())
    is_charged = (sum(source.hours.values()) > 0) & ~load.is_benchmark
    whole = Holding(endpoint=endpoint.name if is_recorded else "")
    for is_partial, prompt, output in _token_rates(load):
        if (is_metered := is_charged & np.isfinite(output)).any():
            for holding, hours in source.hours.items():
                yield key(Measure.METERED_HOURS, holding, is_partial), hours * is_metered
            for measure, rate in ((Measure.PROMPT_TOKENS, prompt), (Measure.OUTPUT_TOKENS, output)):
                yield key(measure, whole, is_partial), np.where(is_metered, rate * source.clock_hours * 3600, 0)


def _token_rates(load: LoadHistory) -> Iterator[tuple[bool, Values, Values]]:
    """Yield the prompt and output tokens per second where all replicas have counts, then where only some have."""
    yield False, load.prompt_tokens_per_second, load.output_tokens_per_second
    if sums := load.partial_sums:
        output = np.where(np.isnan(load.output_tokens_per_second), sums["output_tokens_per_second"], np.nan)
        yield True, sums["prompt_tokens_per_second"], output


def _billed_workers(load: LoadHistory, clock_hours: Hours) -> _Source:
    billed, is_idle = np.nan_to_num(load.replicas_up) * clock_hours, (load.running == 0) & (load.waiting_peak == 0)
    return _Source(UsageBasis.WORKERS, _by_use(billed, {GpuUse.IDLE: is_idle, GpuUse.SERVING: ~is_idle}), clock_hours)


def _estimates(load: LoadHistory, unrecorded_hours: Values) -> Iterator[_Source]:
    """Yield the hours for which the endpoint's history shows it up, in the windows with no recorded holdings."""
    if not unrecorded_hours.any():
        return
    traffic = np.fmax.reduce([load.output_tokens_per_second, load.prompt_tokens_per_second, load.requests_per_second])
    masks = {GpuUse.SERVING: traffic > 0, GpuUse.IDLE: traffic == 0, GpuUse.UNKNOWN: np.isnan(traffic)}
    for basis, counts in (
        (UsageBasis.REPLICAS, np.nan_to_num(load.replicas_up)),
        (UsageBasis.ENDPOINT, load.is_imported & np.isnan(load.replicas_up)),
    ):
        yield _Source(basis, _by_use(counts * unrecorded_hours, masks), unrecorded_hours)


def _by_use(hours: Hours, masks: Mapping[GpuUse, NDArray[np.bool_]]) -> dict[Holding, Hours]:
    return {Holding(use=use): hours * mask for use, mask in masks.items() if hours[mask].any()}
