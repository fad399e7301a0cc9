"""Estimates the histogram of the sum of two independent latencies."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from gpulse.common.histogram import Histogram

_QUANTILES = np.linspace(0, 1, 17)  # at which each bucket is cut into slices
_MARGIN = 1e-6  # of a bucket's width, which keeps its values off its bounds
_LEAN = 0.3  # the farthest that a bucket's neighbours pull its mean from its middle, as a share of its width

Values = NDArray[np.float64]


@lru_cache(maxsize=4096)  # rules ask for the same finished minutes in every pass
def convolved(own: Histogram, added: tuple[Histogram, ...], share: float) -> Histogram:
    """Return `own`, with a random value of `added` added to this share of its values. Bounds and count are kept.

    Every histogram must have values.
    """
    added_count = sum(histogram.count for histogram in added)
    total = own.sum + share * own.count * sum(histogram.sum for histogram in added) / added_count
    if not own.bounds:
        return Histogram(own.bounds, own.counts, total)
    bounds = np.array(own.bounds)
    at_most = (1 - share) * np.cumsum(own.counts[:-1])
    for histogram in added:
        at_most = at_most + share * _pairs_at_most(own, histogram, bounds) / added_count
    counts = np.diff(np.rint(at_most).astype(int), prepend=0, append=own.count)
    return Histogram(own.bounds, tuple(counts.tolist()), total)


def _pairs_at_most(first: Histogram, second: Histogram, limits: Values) -> Values:
    """Return how many pairs of one value from each histogram add up to at most each limit."""
    # The smaller latency is reduced to points, since that errs by less.
    smaller, larger = sorted((first, second), key=lambda histogram: histogram.sum / histogram.count)
    (edges, below), (larger_edges, larger_below) = _cumulative(smaller), _cumulative(larger)
    points = (edges[:-1] + edges[1:]) / 2
    return np.interp(limits[:, None] - points, larger_edges, larger_below) @ np.diff(below)


def _cumulative(histogram: Histogram) -> tuple[Values, Values]:
    """Return ascending values, and how many of the histogram's values are at most each.

    An even spread would put too many values just under a bucket's upper bound, where the least addition makes them
    miss an objective. So they thin out towards that bound, unless they lean towards a next bucket that has values.
    """
    if not histogram.bounds:
        return np.full(2, histogram.sum / histogram.count), np.array([0.0, histogram.count])
    counts, bounds = np.array(histogram.counts), np.array([0, *histogram.bounds, 2 * histogram.bounds[-1]])
    filled, widths = np.flatnonzero(counts)[:, None], np.diff(bounds)
    means = _mean_positions(histogram, widths)[filled]
    # The quantile functions of three distributions with that mean: Beta(1, b), a right triangle, and Beta(a, 1).
    falling = 1 - (1 - _QUANTILES) ** (means / (1 - means))
    triangular = 1 - 1.5 * (1 - means) * np.sqrt(1 - _QUANTILES)
    rising = _QUANTILES ** ((1 - means) / means)
    ends = (np.append(counts[1:], 0)[filled] == 0) & (means > 1 / 3)
    positions = np.maximum(np.where(ends, triangular, np.where(means > 0.5, rising, falling)), _MARGIN)
    positions[:, -1] = 2 * positions[:, -2] - positions[:, -3]  # or the last slice would always reach the bound
    edges = bounds[filled] + widths[filled] * np.minimum(positions, 1)
    return edges.ravel(), (np.cumsum(counts)[filled] - counts[filled] * (1 - _QUANTILES)).ravel()


def _mean_positions(histogram: Histogram, widths: Values) -> Values:
    """Return where each bucket's mean lies, from 0 to 1: towards its fuller neighbour, and so as to give the sum."""
    padded = np.array([0, *histogram.counts, 0])
    below, counts, above = padded[:-2], padded[1:-1], padded[2:]
    positions = 0.5 + _LEAN * (above - below) / np.maximum(below + counts + above, 1)
    least, greatest = histogram.sum_range
    if not counts[-1]:  # otherwise the sum says nothing about the buckets that have bounds
        total = min(max(histogram.sum, least), greatest)
        guessed = least + float(positions * widths @ counts)
        if total < guessed:
            positions *= (total - least) / (guessed - least)
        elif total > guessed:
            positions = 1 - (1 - positions) * (greatest - total) / (greatest - guessed)
    clipped: Values = np.clip(positions, _MARGIN, 1 - _MARGIN)
    return clipped
