"""Loads and sweeps for testing the forecast's pure functions."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from gpulse.capacity.benchmarks.queries import MeasuredSweep
from gpulse.capacity.load import LoadHistory

A_DAY = 144
MONDAY = datetime(2025, 3, 3, tzinfo=UTC)


def daily(peaks, busiest_hour=14):
    """Ten-minute values whose days peak as given."""
    shape = np.minimum(0.65 - 0.4 * np.cos(2 * np.pi * np.arange(A_DAY) / A_DAY), 1)
    return np.roll(np.outer(peaks, shape).ravel(), 6 * (busiest_hour - 12))


def load_of(requests, *, replicas=1, waiting=0.0, **fields):
    ones = np.where(np.isfinite(requests), 1, np.nan)
    load = LoadHistory(
        start_ms=int(MONDAY.timestamp() * 1000),
        requests_per_second=requests,
        prompt_tokens_per_second=1000 * requests,
        output_tokens_per_second=100 * requests,
        running=2 * requests,
        waiting=waiting * ones,
        waiting_peak=1.5 * waiting * ones,
        replicas_up=replicas * ones,
        is_imported=np.zeros(len(requests), bool),
        is_benchmark=np.zeros(len(requests), bool),
    )
    return replace(load, **fields)


def sweep_of(rate, **fields):
    return replace(MeasuredSweep(1, MONDAY, "TTFT <= 500 ms", rate, True, None, 1000, 100, 1, False), **fields)
