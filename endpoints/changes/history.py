"""Reads the traffic of a deploy's old setup and of its new one."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from endpoints.changes.rollout import Rollout
from endpoints.latency.history import serving_replicas
from endpoints.latency.model.samples import WARM_UP, LoadSamples, load_samples, without_warm_up
from endpoints.models import Change, Deploy
from gpulse.protocol.changes import Verdict

_LOOKBACK = timedelta(minutes=30)
_QUIET_LOOKBACK = timedelta(hours=2)  # for an endpoint that had few requests
_ENOUGH_REQUESTS = 300
_MAX_EARLIER_DEPLOYS = 10
_DRAIN_SECONDS = 10
_MARKER_LAG_SECONDS = 120  # a marker may be posted this long after a change that gpulse cannot see
_SHORT_LIVED_SECONDS = 600


class DeployHistory:
    """The samples on each side of one deploy."""

    def __init__(self, deploy: Deploy, rollout: Rollout) -> None:
        self._deploy, self._rollout = deploy, rollout
        earlier = Deploy.objects.filter(endpoint=deploy.endpoint_id, pk__lt=deploy.pk).defer("chart_json")
        self.earlier = [(other, Rollout.of(other)) for other in earlier[:_MAX_EARLIER_DEPLOYS]]  # newest first
        replicas = serving_replicas([deploy.endpoint_id], deploy.started_at - _QUIET_LOOKBACK, of_each_role=True)
        self._ids = [replica.pk for replica in replicas]
        self._removed = [row.pk for row in replicas if row.retired_at and row.retired_at < deploy.started_at]

    def unjudged_changes(self) -> list[Change]:
        """Return the changes of the short-lived deploys just before this one, whose effect counts as this one's."""
        deploys = [other for other, _ in takewhile(lambda pair: _was_short_lived(*pair), self.earlier)]
        return list(Change.objects.filter(deploy__in=deploys).order_by("at", "pk"))

    def since_start(self, end: datetime) -> LoadSamples:
        return load_samples(self._ids, self._deploy.started_at, end)

    def note_first_requests(self, samples: LoadSamples) -> None:
        for pk, switch in self._rollout.switches.items():
            times = samples.time[(samples.replica_id == pk) & (samples.time > switch.started_at) & samples.is_serving]
            if switch.served_at is None and len(times):
                switch.served_at = float(times.min())

    def new(self, samples: LoadSamples) -> LoadSamples:
        """Return the rows of the new setup, without its warm-up."""
        starts = {pk: switch.started_at for pk, switch in self._rollout.new.items()}
        started = {pk: datetime.fromtimestamp(at, UTC) for pk, at in starts.items()}
        return without_warm_up(samples.where(samples.time > _by_row(samples, starts, np.inf)), started)

    def old(self, since_start: LoadSamples, *, is_marked: bool = False, undoing: Collection[int] = ()) -> LoadSamples:
        """Return the rows of the setup that the deploy replaced, or of the one before the deploys that it undoes."""
        skipped = [other for other, rollout in self.earlier if other.pk in undoing or _was_short_lived(other, rollout)]
        before = self._before(_LOOKBACK, skipped)
        if np.nansum(before.requests) < _ENOUGH_REQUESTS:
            before = self._before(_QUIET_LOOKBACK, skipped)
        samples = LoadSamples.joined([before, since_start])
        lag = _MARKER_LAG_SECONDS if is_marked and len(before) and np.ptp(before.time) > 4 * _MARKER_LAG_SECONDS else 0
        ends = {pk: switch.left_at - max(lag, _DRAIN_SECONDS) for pk, switch in self._rollout.switches.items()}
        return samples.where(samples.time <= _by_row(samples, ends, np.inf))

    def _before(self, lookback: timedelta, skipped: Sequence[Deploy]) -> LoadSamples:
        """Return the rows before the deploy, back to the last deploy that made a difference."""
        end = self._deploy.started_at
        start = end - lookback
        for other in skipped:
            if other.changed_at > start:
                start = max(other.started_at - lookback, end - _QUIET_LOOKBACK)
        samples = load_samples(self._ids, start, end)
        for other, rollout in self.earlier:
            lefts = {pk: switch.left_at - _DRAIN_SECONDS for pk, switch in rollout.switches.items()}
            warm = {
                pk: (switch.served_at or switch.started_at) + WARM_UP.total_seconds()
                for pk, switch in rollout.switches.items()
            }
            is_earlier = samples.time <= _by_row(samples, lefts, np.inf)
            is_warm = samples.time >= _by_row(samples, warm, -np.inf)
            if other in skipped:
                samples = samples.where(is_earlier | (samples.time > (rollout.ended_at or np.inf)))
            elif other.assessment.verdict == Verdict.UNCHANGED:
                samples = samples.where(is_earlier | is_warm)
            else:
                is_replaced = np.isin(samples.replica_id, [pk for pk in self._removed if pk not in rollout.switches])
                return samples.where(is_warm & ~is_replaced & (samples.time > other.started_at.timestamp()))
        return samples


def _was_short_lived(deploy: Deploy, rollout: Rollout) -> bool:
    """Return whether a deploy's setup never served, or was replaced before it could be judged."""
    assessment, lasted = deploy.assessment, (rollout.ended_at or np.inf) - rollout.active_at(deploy)
    return not assessment.is_serving or (assessment.verdict == Verdict.UNDECIDED and lasted < _SHORT_LIVED_SECONDS)


def _by_row(samples: LoadSamples, by_replica: dict[int, float], default: float) -> NDArray[np.float64]:
    return np.array([by_replica.get(pk, default) for pk in samples.replica_id.tolist()], np.float64)


def of_replicas(samples: LoadSamples, ids: Collection[int]) -> LoadSamples:
    return samples.where(np.isin(samples.replica_id, list(ids)))


def switches_prefix_cache(old: LoadSamples, new: LoadSamples, *, is_on: bool) -> bool:
    """Return whether only one side has any cache hits, as after a change of a flag that gpulse cannot read.

    If the cache `is_on` and both sides query it, it is the prompts that have changed.
    """
    if is_on and all((side.hit_rate >= 0).any() for side in (old, new)):
        return False
    return bool((old.hit_rate > 0).any() != (new.hit_rate > 0).any())


def as_if_uncached(samples: LoadSamples) -> LoadSamples:
    """Count whole prompts as the load, so that a lost prefix cache is a loss and not a change in the requests."""
    return replace(samples, uncached_prompt_tokens=samples.prompt_tokens)
