"""The figures that describe some replicas' traffic in a span. A figure that the engine does not publish is None."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from endpoints.latency.explain.steps import Array, Ratio, Steps
from gpulse.clients.metrics import HistogramName
from gpulse.protocol.explanation import PhaseName

_MIN_WAITING = 0.5  # the mean number of waiting requests at which a step counts as having a queue
_ASSUMED_DRAFT_TOKENS = 3


class Figures:
    """Times are mean seconds per request, and gauges are means per replica over the steps in which it had work."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.requests = steps.total("requests") or 0
        self.itl, self.e2e = self.mean("itl"), self.mean("e2e")
        self.running, self.waiting = _mean(steps.while_busy("running")), _mean(steps.while_busy("waiting"))
        self.kv_usage = _mean(steps.while_busy("kv_usage"))
        self.peak_running = _max(steps.while_busy("running_peak"))
        self.peak_kv_usage = _max(steps.while_busy("kv_usage_peak"))
        self.preemptions = steps.total("preemptions")
        self.transfer_failures = steps.total("kv_transfer_failures")

    def mean(self, name: HistogramName) -> float | None:
        return self.steps.histogram(name).mean

    @cached_property
    def load(self) -> Ratio:
        """Return the requests that arrived per second at a replica, while it had work."""
        busy = self.steps.is_busy
        return Ratio(*((self.steps.cells(name) * busy).sum(axis=0) for name in ("arrivals", "seconds")))

    @cached_property
    def replicas(self) -> int:
        """Return how many replicas usually reported at once."""
        counts = np.count_nonzero(self.steps.cells("seconds"), axis=0)
        return round(float(np.median(counts[counts > 0]))) if counts.any() else 0

    @cached_property
    def prompt(self) -> Ratio:
        return self._length("prompt_length", "prompt_tokens")

    @cached_property
    def output(self) -> Ratio:
        return self._length("output_length", "generation_tokens")

    def _length(self, histogram: HistogramName, counter: str) -> Ratio:
        """Return tokens per request. The histogram counts a request only at its end, so it may have too few of them."""
        ended, counted = self.steps.histogram(histogram), self.steps.ratio(counter, "requests")
        return ended if ended.count >= self.requests / 2 or not counted.mean else counted

    @cached_property
    def hit_rate(self) -> Ratio:
        return self.steps.ratio("prefix_cache_hits", "prefix_cache_queries")

    @cached_property
    def acceptance(self) -> float | None:
        return self.steps.ratio("accepted_tokens", "draft_tokens").mean

    @cached_property
    def tokens_per_step(self) -> float | None:
        """Return how many tokens speculative decoding gives a request in each step of the engine."""
        if self.acceptance is None:
            return None
        generated, accepted = self.steps.total("generation_tokens") or 0, self.steps.total("accepted_tokens") or 0
        if generated > accepted:
            return generated / (generated - accepted)
        return 1 + _ASSUMED_DRAFT_TOKENS * self.acceptance

    @cached_property
    def wait(self) -> Ratio:
        """Return the time in the queue by Little's law. It needs no request to end, but the gauge is only sampled."""
        waited = self.steps.cells("waiting") * self.steps.cells("seconds")
        requests = self.steps.by_step("requests")
        if not requests.any():  # whoever is first in the queue has waited at least this long
            requests = np.full(len(requests), 1 / max(len(requests), 1))
        return Ratio(waited.sum(axis=0), requests)

    @cached_property
    def has_queue(self) -> NDArray[np.bool_]:
        """Return whether requests waited at each replica in each step."""
        return self.steps.cells("waiting") >= _MIN_WAITING

    @cached_property
    def kv_while_queued(self) -> float | None:
        """Return the KV cache's use as the waiting requests found it, or its mean use if none waited."""
        usage = self.steps.readings("kv_usage")
        chosen = self.has_queue & ~np.isnan(usage)
        if not chosen.any():
            return self.kv_usage
        return float(np.average(usage[chosen], weights=self.steps.cells("waiting")[chosen]))

    @cached_property
    def ttft(self) -> float | None:
        """Return the mean TTFT or, if none was measured, the sum of its known phases."""
        if (measured := self.mean("ttft")) is not None:
            return measured
        return sum(seconds for name, seconds in self.phases.items() if name != "decode") or None

    @cached_property
    def phases(self) -> dict[PhaseName, float]:
        """Return the known phases of a request, which do not overlap."""
        ttft, queue, prefill = self.mean("ttft"), self.mean("queue"), self.mean("prefill")
        transfer = self.steps.histogram("kv_transfer")
        transferring = float(transfer.sums.sum()) / max(self.requests, transfer.count) if transfer.count else None
        if self.waiting is not None:
            # The phases of requests that have not ended are missing. The queue's length shows how long those waited.
            unaccounted = np.inf if ttft is None else ttft - (prefill or 0)
            if queue is None or (ttft is not None and queue + (prefill or 0) < 0.8 * ttft):
                queue = max(queue or 0, min(self.wait.mean or 0, unaccounted))
        if queue and transferring and queue >= 0.9 * transferring:  # vLLM counts the transfer as time in the queue
            queue = max(queue - transferring, 0)
        decode = self._decode()
        if prefill is None and (before_decode := ttft if ttft is not None else self._e2e_without(decode)) is not None:
            prefill = max(before_decode - (queue or 0) - (transferring or 0), 0) if queue is not None else None
        phases: dict[PhaseName, float | None] = {
            "queue": queue,
            "kv_transfer": transferring,
            "prefill": prefill,
            "decode": decode,
        }
        return {name: seconds for name, seconds in phases.items() if seconds is not None}

    @cached_property
    def is_prefill_hidden(self) -> bool:
        """Return whether prefill time is only what an estimate of a long queue leaves over, and so mostly its error."""
        is_estimated = self.mean("prefill") is None and self.mean("queue") is None
        return is_estimated and (self.wait.mean or 0) > (self.ttft or np.inf) / 4

    def _e2e_without(self, decode: float | None) -> float | None:
        return None if self.e2e is None or decode is None else self.e2e - decode

    def _decode(self) -> float | None:
        if (decode := self.mean("decode")) is not None:
            return decode
        # End-to-end latency lags behind TTFT, so their difference is wrong while a queue grows or drains.
        ttft = self.mean("ttft")
        if self.e2e is not None and ttft is not None and self.e2e > 2 * ttft:
            return self.e2e - ttft
        if self.itl is not None and self.output.mean:
            return self.itl * max(self.output.mean - 1, 0)
        if self.e2e is not None and (waited := ttft if ttft is not None else self.mean("queue")) is not None:
            return max(self.e2e - waited, 0)
        return self.e2e

    @cached_property
    def tpot(self) -> float | None:
        """Return the decode time per output token. With speculation, vLLM's ITL is per step and so differs from it."""
        decode, tokens = self.phases.get("decode"), self.output.mean
        return decode / (tokens - 1) if decode and tokens and tokens > 1 else None


def _mean(values: Array) -> float | None:
    return float(values.mean()) if values.size else None


def _max(values: Array) -> float | None:
    return float(values.max()) if values.size else None
