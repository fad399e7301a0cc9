"""Explains a span from its replicas' history: whether it was slower, in which phase, and why."""

from dataclasses import replace

import numpy as np

from endpoints.latency.explain.attribution import (
    Weights,
    added_to_ttft,
    is_due_to_traffic,
    lasting_shares_of,
    shares_of,
)
from endpoints.latency.explain.causes import describe
from endpoints.latency.explain.detection import (
    MIN_REQUESTS,
    Latency,
    Rise,
    baseline_of,
    odd_replicas,
    rises,
    slow_steps,
)
from endpoints.latency.explain.evidence import describe_seconds
from endpoints.latency.explain.figures import Figures
from endpoints.latency.explain.inputs import Comparison, GpuReadings
from endpoints.latency.explain.signals import Signals
from endpoints.latency.explain.steps import Steps
from gpulse.protocol.explanation import Explanation, PhaseChange, PhaseName

_LATENCY_NAMES: dict[Latency, str] = {"ttft": "TTFT", "queue": "queue time", "itl": "ITL", "e2e": "end-to-end latency"}
_PHASE_NAMES: dict[PhaseName | None, str] = {
    "queue": "queueing",
    "prefill": "prefill",
    "decode": "decode",
    "kv_transfer": "KV transfer",
}
_OBJECTIVES: dict[Latency, Latency] = {"ttft": "ttft", "queue": "ttft", "itl": "itl"}  # that a latency counts against
_NO_REQUESTS = Explanation(verdict="cannot-tell", summary="gpulse saw no users' requests in this span.")
_PROBED = " These are the times of generation probes, since the engine publishes none for its users' requests."


class SpanAnalysis:
    """Compares a span's traffic with its baseline, and then explains the difference.

    The two stages let a caller load GPU readings and changes only for a span that `may_be_slower`, and only for the
    ranges of steps in `baseline` and `slow_steps`.
    """

    def __init__(self, comparison: Comparison) -> None:
        steps = Steps.of([[*replica.before, *replica.during] for replica in comparison.replicas])
        first = max((len(replica.before) for replica in comparison.replicas), default=0)
        self._earlier, during = steps.between(0, first), steps.between(first, len(steps))
        self.baseline = baseline_of(self._earlier, during)
        self._before, self._during = Figures(steps.between(*self.baseline)), Figures(during)
        self._has_baseline = self._before.requests >= MIN_REQUESTS
        self._rises = rises(self._before, self._during) if self._has_baseline else []
        # The replicas that became slower, with their figures, and the others.
        self._rows, self._slow = list(range(len(comparison.replicas))), (self._before, self._during)
        self._peers: Figures | None = None
        if self._has_baseline:
            self._narrow_to_odd_replicas()
        self.slow_steps = slow_steps(*self._slow, self._rises) if self._rises else (0, len(during))

    def _narrow_to_odd_replicas(self) -> None:
        if not (rows := odd_replicas(self._before, self._during)):
            return
        own_past, (during, peers) = Figures(self._before.steps.of_replicas(rows)), self._split_replicas(rows)
        before = own_past if own_past.requests >= MIN_REQUESTS else self._before
        found = rises(before, during)
        # If all replicas became slower, some will have had the worst of it by chance.
        if _largest_factor(rises(self._before, peers)) ** 2 > _largest_factor(found):
            return
        if any(rise.is_clear for rise in found) or (found and not any(rise.is_clear for rise in self._rises)):
            self._rows, self._slow, self._peers, self._rises = rows, (before, during), peers, found

    def _split_replicas(self, rows: list[int]) -> tuple[Figures, Figures]:
        """Return the figures of these replicas in the span, and those of the others."""
        steps = self._during.steps
        others = [row for row in range(steps.replica_count) if row not in rows]
        return Figures(steps.of_replicas(rows)), Figures(steps.of_replicas(others))

    @property
    def may_be_slower(self) -> bool:
        return bool(self._rises) or self._queues_after_idle_time

    @property
    def was_queued(self) -> bool:
        """Return whether the baseline has a queue throughout, and so is part of the same overload."""
        busy = self._before.steps.is_busy
        return bool(busy.any() and self._before.has_queue[busy].mean() > 0.8)

    @property
    def slowest_first(self) -> list[int]:
        """Return the indexes of the replicas that became slower and had requests, by their mean ITL in the span."""
        steps = self._during.steps
        itl = steps.cells("itl_sum").sum(axis=1) / np.maximum(steps.cells("itl_count").sum(axis=1), 1)
        busy = set(np.flatnonzero(steps.is_busy.any(axis=1)).tolist())
        return sorted((row for row in self._rows if row in busy), key=lambda row: -itl[row])

    def explain(self, comparison: Comparison, latency: Latency | None = None) -> Explanation:
        """Explain the span or, if `latency` is given, only the rise of that latency.

        `comparison` has the same traffic as at first, and may add GPUs and changes.
        """
        during = self._during
        if not during.steps.is_busy.any():
            return _NO_REQUESTS.model_copy()
        if self._queues_after_idle_time:
            explanation = self.explain_as_it_is(comparison)
            return explanation.model_copy(update={"summary": f"It was idle before this span. {explanation.summary}"})
        if not self._has_baseline:
            summary = "There is nothing to compare with: gpulse saw too few requests before this span. "
            return Explanation(
                verdict="cannot-tell", summary=summary + self._split_as_it_is(None), phases=self._phases()
            )
        found = [rise for rise in self._rises if latency is None or latency == _OBJECTIVES.get(rise.latency)]
        if found:
            replicas, (before, slow) = [comparison.replicas[row] for row in self._rows], self._slow
            signals = Signals(comparison, replicas, before, Figures(slow.steps.between(*self.slow_steps)), self._peers)
            shares = shares_of(signals, latency)
            if any(rise.is_clear for rise in found) or not is_due_to_traffic(next(iter(shares)), signals):
                return self._slower(self._headline(found), shares, signals)
        if during.requests < MIN_REQUESTS:
            return Explanation(verdict="cannot-tell", summary="This span has too few requests to tell.")
        if all(during.mean(name) is None or self._before.mean(name) is None for name in _LATENCY_NAMES):
            return Explanation(verdict="cannot-tell", summary="gpulse has no latencies to compare for this span.")
        summary = "This span was no slower than the time before it, allowing for ordinary variation."
        if self._rises and (text := _describe_rise(self._rises[0], *self._slow)):
            summary = f"{text}{self._where}, but gpulse cannot tell that from ordinary variation of the traffic."
        if during.itl is None and during.e2e is None:
            summary += " The time after the first token is unknown."
        return Explanation(
            verdict="not-slower", summary=summary + _PROBED * comparison.is_probed, phases=self._phases()
        )

    def explain_as_it_is(self, comparison: Comparison, latency: Latency | None = None) -> Explanation:
        """Explain where the span's time goes, without a baseline. For an endpoint that is known to be too slow."""
        nothing, during = Figures(self._earlier.between(0, 0)), self._during
        if not during.steps.is_busy.any():
            return _NO_REQUESTS.model_copy()
        replicas = [
            replace(replica, gpus=[replace(gpu, before=GpuReadings()) for gpu in replica.gpus])
            for replica in comparison.replicas
        ]
        comparison = replace(comparison, replicas=replicas, changes=(), restarts=())
        signals = Signals(comparison, replicas, nothing, during)
        if rows := odd_replicas(nothing, during):
            slow, peers = self._split_replicas(rows)
            signals = Signals(comparison, [replicas[row] for row in rows], nothing, slow, peers)
        return self._slower(self._split_as_it_is(latency), lasting_shares_of(signals, latency), signals)

    @property
    def _queues_after_idle_time(self) -> bool:
        """Return whether requests queued at an endpoint that was seen idle before, which needs no baseline."""
        during = self._during
        was_idle = not self._has_baseline and self._earlier.total("seconds") and not self._before.has_queue.any()
        return bool(was_idle and during.has_queue.sum() >= 2 and during.phases.get("queue", 0) > (during.ttft or 0) / 2)

    def _slower(self, headline: str, shares: Weights, signals: Signals) -> Explanation:
        return Explanation(
            verdict="slower",
            summary=headline + _PROBED * signals.comparison.is_probed,
            causes=[describe(cause, share, signals) for cause, share in shares.items()],
            phases=self._phases(),
        )

    def _phases(self) -> list[PhaseChange]:
        earlier = self._before.phases if self._before.requests else {}
        return [
            PhaseChange(
                phase=phase,
                before_ms=round(1000 * earlier[phase], 1) if phase in earlier else None,
                during_ms=round(1000 * seconds, 1),
            )
            for phase, seconds in self._during.phases.items()
        ]

    @property
    def _where(self) -> str:
        return f" at {len(self._rows)} of its replicas" if self._peers else ""

    def _headline(self, found: list[Rise]) -> str:
        """Say how far the latency rose, and which phase added most to it."""
        rise = max(found, key=lambda rise: rise.is_clear)
        before, during = self._slow
        text = _describe_rise(rise, before, during) or "Requests wait longer"
        text += f"{self._where}."
        added = added_to_ttft(before, during) if rise.latency in ("ttft", "e2e") else {}
        if rise.latency == "e2e" and "decode" in before.phases:
            added["decode"] = max(during.phases.get("decode", 0) - before.phases["decode"], 0)
        return text + _largest_part(added)

    def _split_as_it_is(self, latency: Latency | None) -> str:
        during = self._during
        name = next((name for name in (latency or "ttft", "queue", "e2e") if during.mean(name) is not None), None)
        if name is None:
            return f"On average, {during.waiting or 0:.0f} requests wait at each replica."
        percentile = during.steps.distribution(name).percentile(95)
        level = percentile.value if percentile else during.mean(name) or 0
        text = f"{'p95' if percentile else 'Mean'} {_LATENCY_NAMES[name]} is {describe_seconds(level)}."
        parts: dict[PhaseName | None, float] = {
            phase: time for phase, time in during.phases.items() if phase != "decode"
        }
        parts[None] = max((during.ttft or 0) - sum(parts.values()), 0)
        return text + _largest_part(parts) * (name == "ttft")


def _largest_factor(found: list[Rise]) -> float:
    return max((rise.factor for rise in found), default=1)


def _describe_rise(rise: Rise, before: Figures, during: Figures) -> str | None:
    """Describe the rise by a percentile if the buckets are fine enough to show it, and else by the exact mean."""
    name, percent = _LATENCY_NAMES[rise.latency], rise.percentile or 95
    old, new = (figures.steps.distribution(rise.latency).percentile(percent) for figures in (before, during))
    if old and new and new.low >= old.high:
        return f"p{percent} {name} rose from {describe_seconds(old.value)} to {describe_seconds(new.value)}"
    old_mean, new_mean = before.mean(rise.latency), during.mean(rise.latency)
    if old_mean is None or new_mean is None or new_mean <= old_mean:
        return None
    return f"Mean {name} rose from {describe_seconds(old_mean)} to {describe_seconds(new_mean)}"


def _largest_part(seconds: dict[PhaseName | None, float]) -> str:
    phase = max(seconds, key=seconds.__getitem__, default=None)
    if phase is None or not seconds[phase]:
        return ""
    return f" {seconds[phase] / sum(seconds.values()):.0%} of it is {_PHASE_NAMES[phase]}."
