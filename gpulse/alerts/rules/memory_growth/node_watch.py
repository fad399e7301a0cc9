"""Follows the memory of one node's engines from sample to sample.

A reading that stays level costs one baseline in memory, and no write. Only one that has grown gets a `MemoryTrend`.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from pydantic import BaseModel

from fleet.models import Node
from gpulse.alerts.rules.memory_growth.backlog import Backlog, GpuMemoryHistory, HistoryRequest
from gpulse.alerts.rules.memory_growth.readings import MemoryReading, memory_readings, ray_workers
from gpulse.alerts.rules.memory_growth.trend import MemoryTrend
from gpulse.common.sizes import MIB
from gpulse.protocol import report as schema

_WARM_UP_SECONDS = 600
_NOTABLE_SHARE = 0.02  # of the free memory
_MIN_NOTABLE_BYTES = 8 * MIB
_SAVE_EVERY_SECONDS = 3600
_UNCHANGED_EVERY_SECONDS = 900


class SavedTrends(BaseModel):
    """The part of a `NodeWatch` that survives a restart of gpulse."""

    at: int = 0
    trends: dict[str, MemoryTrend] = {}
    launches: dict[str, list[str]] = {}  # by the same keys: the engines whose exit ends the trend

    @property
    def has_climb(self) -> bool:
        return any(trend.climb for trend in self.trends.values())


class _Baseline(NamedTuple):
    lowest_bytes: int
    last_bytes: int


class NodeWatch:
    """Times are Unix seconds on the node's clock, so a step of the server's clock changes nothing."""

    def __init__(self) -> None:
        self.state = SavedTrends()
        self.readings: dict[str, MemoryReading] = {}  # of the last sample, for each trend that it had one of
        self.must_save = self.is_climbing = False
        self.request: HistoryRequest | None = None  # for the history of `_unfilled`
        # The readings of the last sample whose history is due to be read, each with the end of its engine's warm-up.
        self._unfilled: dict[MemoryReading, int] = {}
        self._workers: dict[str, frozenset[int]] = {}  # by engine id: the pids of its workers under Ray
        self._backlog = Backlog()
        self._baselines: dict[str, _Baseline] = {}
        self._loading_at: dict[str, int] = {}  # by engine id: the last sample that found it loading
        self._last_gpu_inputs: tuple[set[str], list[int | None]] | None = None
        self._previous_at = self._saved_at = self._gpus_read_at = 0
        self._saved_highs: dict[str, int] = {}

    def restore(self, saved: SavedTrends) -> None:
        """Take over the stored trends, if another process has seen more than this one."""
        if saved.at > self.state.at:
            self.state, self._saved_at = saved.model_copy(deep=True), saved.at
            self.is_climbing = saved.has_climb

    def save_to(self, saved: SavedTrends) -> None:
        saved.at, saved.trends, saved.launches = self.state.at, self.state.trends, self.state.launches
        self.must_save, self._saved_at = False, saved.at
        for key, reading in self.readings.items():
            self._saved_highs[key] = max(reading.held_bytes, self._saved_highs.get(key, 0))

    def sample(
        self, node: Node, report: schema.Report, loading: Collection[str], horizon_of: Callable[[MemoryReading], float]
    ) -> None:
        """Add the report's readings, except those of the engines in `loading`. A horizon is in seconds."""
        at, state = int(report.taken_at), self.state
        if at < state.at:  # the node's clock has stepped back
            self._baselines, self._loading_at, self._last_gpu_inputs = {}, {}, None
            self._drop(list(state.trends))
        self._previous_at, state.at, self.readings = state.at, at, {}
        engines = {engine.id: engine for engine in report.engines}
        self._loading_at = {key: seen for key, seen in self._loading_at.items() if key in engines}
        self._loading_at.update(dict.fromkeys(loading, at))
        ready = engines.keys() - loading
        self._drop([key for key, ids in state.launches.items() if not ready.issuperset(ids)])

        self._backlog.note(node, report)
        self._unfilled, is_new = {}, self._backlog.predates_enrolment
        may_refill = self._backlog.is_due(at)
        with_gpus = self._must_read_gpus(report, ready) or (may_refill and (is_new or bool(state.trends)))
        earlier = self._baselines
        self._baselines = {} if with_gpus else earlier
        self._note_workers(report, ready)
        for reading in memory_readings(node, report, self._workers, with_gpus=with_gpus):
            ids = [reading.engine_id] if reading.engine_id else list(engines)
            if not ready.issuperset(ids):
                continue
            has_trend = reading.key in state.trends or self._begin_trend(reading, earlier, [engines[id] for id in ids])
            if may_refill and reading.overhead_bytes is not None and (has_trend or is_new):
                self._unfilled[reading] = self._warm_at([engines[id] for id in ids])
            if not has_trend:
                continue
            self.readings[reading.key] = reading
            if at != self._previous_at:
                self._extend_trend(reading, horizon_of(reading))
        uuids = [reading.gpu_uuid or "" for reading in self._unfilled]
        self.request = (self.request or HistoryRequest(at=at, gpu_uuids=uuids)) if uuids else None
        self.must_save |= bool(state.trends) and at - self._saved_at >= _SAVE_EVERY_SECONDS
        self.is_climbing = self.state.has_climb

    def refill(self, history: GpuMemoryHistory, horizon_of: Callable[[MemoryReading], float]) -> None:
        """Fill the trends from the response to `request`. History has only the memory in use on a whole GPU."""
        state = self.state
        for reading, warm_at in self._unfilled.items():
            points, overhead = history.used_bytes.get(reading.gpu_uuid or "", []), reading.overhead_bytes or 0
            earlier = [(at, used - overhead) for at, used in points if warm_at <= at < state.at]
            if earlier and reading.held_bytes - min(held for _, held in earlier) >= _notable_bytes(reading):
                state.trends.setdefault(reading.key, MemoryTrend(warm_at=warm_at)).refill(earlier)
                state.launches[reading.key], self.readings[reading.key] = [reading.engine_id or ""], reading
                self._extend_trend(reading, horizon_of(reading))
        self._backlog.note_read(history.at)
        self.request, self._unfilled, self.is_climbing = None, {}, state.has_climb

    def _note_workers(self, report: schema.Report, ready: set[str]) -> None:
        """Keep the Ray workers that each engine had when its warm-up ended. A later one is another engine's."""
        known = (engine for engine in report.engines if engine.id in ready and engine.id in self._workers)
        warm = (engine.id for engine in known if self._warm_at([engine]) <= self.state.at)
        self._workers = {engine_id: self._workers[engine_id] for engine_id in warm}
        if ready - self._workers.keys():
            found = ray_workers(report)
            self._workers = {engine_id: found.get(engine_id, frozenset()) for engine_id in ready} | self._workers

    def _warm_at(self, engines: list[schema.Engine]) -> int:
        return _WARM_UP_SECONDS + int(max(self._loading_at.get(engine.id, engine.started_at) for engine in engines))

    def _must_read_gpus(self, report: schema.Report, ready: set[str]) -> bool:
        """Return whether to read the GPUs, which is most of a sample's cost. Their memory in use seldom changes."""
        used = [gpu.memory_used_bytes if gpu.memory_total_bytes else None for gpu in report.gpus]  # unified has no size
        is_unchanged = None not in used and (ready, used) == self._last_gpu_inputs
        if is_unchanged and not self.is_climbing and self.state.at - self._gpus_read_at < _UNCHANGED_EVERY_SECONDS:
            return False
        self._last_gpu_inputs, self._gpus_read_at = (ready, used), self.state.at
        return True

    def _begin_trend(
        self, reading: MemoryReading, baselines: Mapping[str, _Baseline], engines: list[schema.Engine]
    ) -> bool:
        """Begin a trend if the reading has grown notably, and return whether it has. Otherwise keep its baseline."""
        key, held, at = reading.key, reading.held_bytes, self.state.at
        baseline = baselines.get(key)
        if baseline is None or held - baseline.lowest_bytes < _notable_bytes(reading):
            self._baselines[key] = _Baseline(min(held, baseline.lowest_bytes) if baseline else held, held)
            return False
        warm_at = self._warm_at(engines)
        # Without a port to watch, loading cannot be told from serving.
        if at < warm_at and any(engine.listening is None for engine in engines):
            return False
        # The clock may have stepped back since the engine started.
        trend = self.state.trends[key] = MemoryTrend(warm_at=min(warm_at, at + _WARM_UP_SECONDS))
        trend.add(self._previous_at, baseline.last_bytes)
        self.state.launches[key] = [engine.id for engine in engines]
        return True

    def _extend_trend(self, reading: MemoryReading, horizon_seconds: float) -> None:
        trend, notable = self.state.trends[reading.key], _notable_bytes(reading)
        was_climbing = trend.climb is not None
        trend.add(self.state.at, reading.held_bytes)
        trend.judge(self.state.at, reading.held_bytes, reading.free_bytes, horizon_seconds)
        has_grown = reading.held_bytes - self._saved_highs.get(reading.key, 0) >= notable
        self.must_save |= has_grown or was_climbing != (trend.climb is not None)
        if trend.has_settled(notable):
            self._drop([reading.key])

    def _drop(self, keys: list[str]) -> None:
        for key in keys:
            del self.state.trends[key], self.state.launches[key]
            self.readings.pop(key, None)
            self._saved_highs.pop(key, None)
            self.must_save = True


def _notable_bytes(reading: MemoryReading) -> float:
    return max(_MIN_NOTABLE_BYTES, _NOTABLE_SHARE * reading.free_bytes)
