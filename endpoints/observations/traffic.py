"""Works out users' traffic between two readings: the increase of the engine's counters, minus gpulse's own probes."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict

from gpulse.clients.generation_probe import EMBEDDINGS_PATH, MAX_TOKENS, Generation, ProbeOutcome
from gpulse.clients.metrics import Metrics

_ASSUMED_PROMPT_TOKENS = 100  # more than a chat template usually makes of the probe's prompt


class ProbeTraffic(BaseModel):
    """How much of the engine's counters is due to gpulse's generation probes.

    The metrics may be read in the middle of a probe, so the probe's likely share is added when it is sent, and
    corrected when it ends.
    """

    model_config = ConfigDict(frozen=True)

    owed: dict[str, float] = {}  # by counter: probe traffic that has not yet been subtracted from an increase
    booked: dict[str, float] = {}  # the estimate for the probe in flight
    in_flight_until: datetime | None = None
    ended_at: datetime | None = None
    last: Generation | None = None  # the last probe that was answered

    def sending(self, token_limit: int, until: datetime) -> "ProbeTraffic":
        """Return a copy that includes the estimated share of a probe which is being sent."""
        booked = _counter_increments(self.last or Generation(outcome=ProbeOutcome.ANSWERED, tokens=token_limit))
        return self.model_copy(update={"owed": _sum(self.owed, booked), "booked": booked, "in_flight_until": until})

    def ending(self, result: Generation | None, at: datetime) -> "ProbeTraffic":
        """Return a copy with the estimate replaced by the probe's real share. With no result, the estimate stays."""
        owed = _sum(_sum(self.owed, _counter_increments(result)), self.booked, sign=-1) if result else self.owed
        is_answered = result is not None and result.outcome == ProbeOutcome.ANSWERED
        return ProbeTraffic(owed=owed, ended_at=at, last=result if is_answered else self.last)

    def was_in_flight_since(self, since: datetime) -> bool:
        end = self.in_flight_until or self.ended_at
        return end is not None and end > since

    def after_reading(self, earlier: Metrics | None, earlier_at: datetime | None, later: Metrics) -> "ProbeTraffic":
        """Return a copy without the probe traffic that this reading of the metrics has accounted for."""
        # Drop probe traffic that has not shown in the counters for a whole interval: the probe went to another process,
        # or its share was overestimated.
        if earlier is None or earlier_at is None or not self.was_in_flight_since(earlier_at):
            return self.model_copy(update={"owed": self.booked if earlier is None else {}})
        increases = {counter: _increase(earlier, later, counter) or 0 for counter in self.owed}
        return self.model_copy(update={"owed": _sum(self.owed, increases, sign=-1)})

    def served(self, earlier: Metrics, later: Metrics, counter: str) -> float | None:
        """Return the counter's increase without gpulse's probes, or None if the counter is missing or was reset."""
        increase = _increase(earlier, later, counter)
        from_probes = self.owed.get(
            "request_count" if counter == "itl_count" and later.itl_counts_requests else counter, 0
        )
        return None if increase is None else max(increase - from_probes, 0)

    def served_ms(self, earlier: Metrics, later: Metrics, latency: str) -> float | None:
        """Return the mean `ttft`, `itl` or `request` latency of users' requests, or None if none was timed."""
        seconds, count = (_increase(earlier, later, f"{latency}_{part}") for part in ("seconds_sum", "count"))
        user_count = self.served(earlier, later, f"{latency}_count")
        if seconds is None or not count or not user_count:
            return None
        probe_ms = getattr(self.last, "total_ms" if latency == "request" else f"{latency}_ms", None)
        users_ms = 0 if probe_ms is None else 1000 * seconds - (count - user_count) * probe_ms
        # The probe's timing includes the network, and so can exceed the server's own total for all requests.
        return users_ms / user_count if users_ms > 0 else 1000 * seconds / count


def without_our_probe(metrics: Metrics) -> Metrics:
    """Subtract gpulse's probe from the gauges: from `waiting` if any request waits, since the probe is the newest."""
    for gauge in ("waiting", "running"):
        for name, load in metrics.loads.items():
            if (value := getattr(load, gauge) or 0) >= 1:
                loads = metrics.loads | {name: load.model_copy(update={gauge: value - 1})}
                return metrics.model_copy(update={"loads": loads})
    return metrics


def _counter_increments(result: Generation) -> dict[str, float]:
    """Return how much one probe adds to each of the engine's counters."""
    is_answered = result.outcome == ProbeOutcome.ANSWERED
    is_error = result.outcome == ProbeOutcome.FAILED or (result.status or 0) >= 500
    errors = {"failed": 1.0, "server_errors": 1.0} if is_error else {}
    if not is_answered and not result.tokens:
        return errors
    tokens = result.tokens or (0 if result.path == EMBEDDINGS_PATH else MAX_TOKENS)
    return {
        **errors,
        "prompt_tokens": result.prompt_tokens or _ASSUMED_PROMPT_TOKENS,
        "generation_tokens": tokens,
        "completed": float(is_answered),
        "request_count": float(is_answered),
        "ttft_count": 1,
        "itl_count": max(tokens - 1, 0),
    }


def _sum(first: dict[str, float], second: dict[str, float], sign: int = 1) -> dict[str, float]:
    sums = {name: first.get(name, 0) + sign * second.get(name, 0) for name in first | second}
    return {name: value for name, value in sums.items() if value > 0}


def _increase(earlier: Metrics, later: Metrics, counter: str) -> float | None:
    before, after = earlier.total(counter), later.total(counter)
    return None if before is None or after is None or after < before else after - before
