"""What a server did for its users between two readings: its counters' rise, less the share of our own probes."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict

from gpulse.clients.generation_probe import EMBEDDINGS_PATH, MAX_TOKENS, Generation, ProbeOutcome
from gpulse.clients.metrics import Metrics

_ASSUMED_PROMPT_TOKENS = 100  # more than a chat template usually makes of ours


class ProbeTraffic(BaseModel):
    """A reading may fall in the middle of a probe, so its likely share is booked as it is sent, and corrected after."""

    model_config = ConfigDict(frozen=True)

    owed: dict[str, float] = {}  # by counter: ours, and not yet taken out of a rise
    booked: dict[str, float] = {}  # for the probe in flight
    in_flight_until: datetime | None = None
    ended_at: datetime | None = None
    last: Generation | None = None  # that was answered

    def sending(self, token_limit: int, until: datetime) -> "ProbeTraffic":
        booked = _counter_increments(self.last or Generation(outcome=ProbeOutcome.ANSWERED, tokens=token_limit))
        return self.model_copy(update={"owed": _sum(self.owed, booked), "booked": booked, "in_flight_until": until})

    def ending(self, result: Generation | None, at: datetime) -> "ProbeTraffic":
        """With no result, what was booked stands."""
        owed = _sum(_sum(self.owed, _counter_increments(result)), self.booked, sign=-1) if result else self.owed
        is_answered = result is not None and result.outcome == ProbeOutcome.ANSWERED
        return ProbeTraffic(owed=owed, ended_at=at, last=result if is_answered else self.last)

    def was_in_flight_since(self, moment: datetime) -> bool:
        end = self.in_flight_until or self.ended_at
        return end is not None and end > moment

    def after_reading(self, earlier: Metrics | None, earlier_at: datetime | None, later: Metrics) -> "ProbeTraffic":
        # What a whole interval has not shown will not come: it went to another process, or was overestimated.
        if earlier is None or earlier_at is None or not self.was_in_flight_since(earlier_at):
            return self.model_copy(update={"owed": self.booked if earlier is None else {}})
        rises = {counter: _increase(earlier, later, counter) or 0 for counter in self.owed}
        return self.model_copy(update={"owed": _sum(self.owed, rises, sign=-1)})

    def served(self, earlier: Metrics, later: Metrics, counter: str) -> float | None:
        rise = _increase(earlier, later, counter)
        ours = self.owed.get("request_count" if counter == "itl_count" and later.itl_counts_requests else counter, 0)
        return None if rise is None else max(rise - ours, 0)

    def served_ms(self, earlier: Metrics, later: Metrics, latency: str) -> float | None:
        """The mean of `ttft`, `itl` or `request`. None where no user's request was timed."""
        seconds, count = (_increase(earlier, later, f"{latency}_{part}") for part in ("seconds_sum", "count"))
        theirs = self.served(earlier, later, f"{latency}_count")
        if seconds is None or not count or not theirs:
            return None
        ours_ms = getattr(self.last, "total_ms" if latency == "request" else f"{latency}_ms", None)
        rest_ms = 0 if ours_ms is None else 1000 * seconds - (count - theirs) * ours_ms
        # Our timing includes the network, and so can be more than the server's own for all requests together.
        return rest_ms / theirs if rest_ms > 0 else 1000 * seconds / count


def without_our_probe(metrics: Metrics) -> Metrics:
    """While anything waits, the newest request is taken to be among it."""
    for gauge in ("waiting", "running"):
        for name, load in metrics.loads.items():
            if (value := getattr(load, gauge) or 0) >= 1:
                loads = metrics.loads | {name: load.model_copy(update={gauge: value - 1})}
                return metrics.model_copy(update={"loads": loads})
    return metrics


def _counter_increments(result: Generation) -> dict[str, float]:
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
