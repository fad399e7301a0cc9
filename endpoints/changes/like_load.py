"""Compares a new setup's latency with the old one's at like load, against the best reference that there is."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from endpoints.latency.model.comparison import Ratio, compare
from endpoints.latency.model.offered_load import Latency
from endpoints.latency.model.samples import LoadSamples
from gpulse.protocol.changes import LoadPoint

_STILL_RUNNING_SECONDS = 60
_MAX_POINTS = 60


class Ratios(NamedTuple):
    by_latency: dict[Latency, Ratio]
    reason: str  # why a latency is missing


def compare_setups(old: LoadSamples, new: LoadSamples) -> Ratios:
    """Return new over old. Where the new setup is still getting faster, only its later half counts."""
    whole = _compare_with_reference(old, new)
    if not whole.by_latency:
        return whole
    later = _compare_with_reference(old, new.where(new.time >= np.median(new.time))).by_latency
    warming = {
        name: later[name]
        for name, ratio in whole.by_latency.items()
        if name in later and later[name].is_probed == ratio.is_probed and _is_warming(ratio, later[name])
    }
    return Ratios(whole.by_latency | warming, whole.reason)


def _is_warming(whole: Ratio, later: Ratio) -> bool:
    return whole.value > 1 and (later.high < whole.value or later.value < whole.value**0.4)


def _compare_with_reference(old: LoadSamples, new: LoadSamples) -> Ratios:
    """Prefer old replicas that still run, which share the moment's traffic, and then the new replicas' own past."""
    if not len(old) or not len(new):
        return _ratios(old, new)
    is_own, is_current = np.isin(old.replica_id, new.replica_id), old.time >= new.time.min()
    own_past, peers = old.where(is_own), old.where(is_current & ~is_own)
    in_time = _ratios(own_past if own_past.is_serving.any() else old, new)
    if not peers.is_serving.any() or peers.time.max() < new.time.max() - _STILL_RUNNING_SECONDS:
        return in_time
    # Replicas may have differed before the deploy, as on other hardware.
    known_gap = _ratios(old.where(~is_current & np.isin(old.replica_id, peers.replica_id)), own_past).by_latency
    ratios = dict(in_time.by_latency)
    for name, ratio in _ratios(peers, new).by_latency.items():
        if (gap := known_gap.get(name)) and not gap.low <= 1 <= gap.high:
            ratio = _divided(ratio, gap)
        own = in_time.by_latency.get(name)
        if own is None or not ((_is_sharper(own, ratio) and own.low <= ratio.value <= own.high) or _belies(own, ratio)):
            ratios[name] = ratio
    return Ratios(ratios, in_time.reason)


def _ratios(reference: LoadSamples, subject: LoadSamples) -> Ratios:
    found = compare(reference, subject)
    both: dict[Latency, Ratio | None] = {"ttft": found.ttft, "itl": found.itl}
    return Ratios({name: ratio for name, ratio in both.items() if ratio}, found.reason)


def _margin(ratio: Ratio) -> float:
    return math.log(ratio.high / ratio.low) / 2


def _is_sharper(one: Ratio, other: Ratio) -> bool:
    return (one.is_probed, _margin(one)) < (other.is_probed, _margin(other))


def _belies(in_time: Ratio, beside_peers: Ratio) -> bool:
    """Return whether a replica that differs from its peers is much as it was itself before the deploy."""
    is_nearer = abs(math.log(in_time.value)) < abs(math.log(beside_peers.value)) / 2
    return is_nearer and (beside_peers.is_probed or not in_time.is_probed)


def _divided(ratio: Ratio, by: Ratio) -> Ratio:
    value, margin = ratio.value / by.value, math.exp(math.hypot(_margin(ratio), _margin(by)))
    expected = ratio.expected_seconds * by.value
    return replace(ratio, value=value, low=value / margin, high=value * margin, expected_seconds=expected)


def load_points(samples: LoadSamples) -> list[LoadPoint]:
    """Return an even selection of the samples, as the points of a chart."""
    rows = np.flatnonzero(np.isfinite(samples.concurrency) & ((samples.ttft > 0) | (samples.itl > 0)))
    return [
        LoadPoint(
            concurrency=round(samples.concurrency[row], 2),
            requests=np.nan_to_num(samples.requests[row]),
            ttft_ms=_ms(samples.ttft[row]),
            itl_ms=_ms(samples.itl[row] / samples.tokens_per_itl[row]),
        )
        for row in rows[:: max(math.ceil(len(rows) / _MAX_POINTS), 1)]
    ]


def _ms(seconds: float) -> float | None:
    return round(1000 * seconds, 2) if seconds > 0 else None
