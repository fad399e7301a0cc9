"""Adds the time spent at prefill replicas to the latencies that decode replicas measure, to estimate what users see."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from endpoints.latency.convolution import convolved
from endpoints.latency.served import ServedTraffic
from gpulse.clients.metrics import HistogramName
from gpulse.common.histogram import Distribution

Traffic = TypeVar("Traffic", bound=ServedTraffic)
DELAYED_BY_PREFILL: tuple[HistogramName, ...] = ("ttft", "e2e")
_NEARLY_ALL = 0.9  # the roles are read at different moments, so their counts of the same requests differ a little
_NEIGHBOURS = 2  # steps on each side


def with_prefill(decode: Traffic, prefill: ServedTraffic) -> Traffic:
    """Return the decode replicas' traffic in a span, with the prefill replicas' TTFT added to its latencies."""
    return next(steps_with_prefill([decode], [prefill]))


def steps_with_prefill(decode: Sequence[Traffic], prefill: Sequence[ServedTraffic]) -> Iterator[Traffic]:
    """Do the same for consecutive steps of time.

    A router may send short prompts straight to decode, so only as many requests are delayed as prefill has counted.
    That share is taken over neighbouring steps, since the roles may count one request in different steps.
    """
    waits = [step.distribution("ttft") for step in prefill]
    prefilled, decoded = [wait.count for wait in waits], [step.distribution("ttft").count for step in decode]
    for index, step in enumerate(decode):
        around = slice(max(index - _NEIGHBOURS, 0), index + _NEIGHBOURS + 1)
        if not any(prefilled[around]):
            yield step
        elif not any(decoded[around]):  # prefill's TTFT is all that is known, and is a lower limit
            yield replace(step, distributions=step.distributions | {"ttft": waits[index]}, adds_prefill=True)
        else:
            share = sum(prefilled[around]) / sum(decoded[around])
            wait = waits[index] if prefilled[index] else Distribution.merged(waits[around])
            yield _delayed(step, wait, 1 if share >= _NEARLY_ALL else share)


def _delayed(traffic: Traffic, wait: Distribution, share: float) -> Traffic:
    added = tuple(histogram for histogram in wait.histograms if histogram.count)
    delayed = {
        name: Distribution(convolved(own, added, share) if own.count else own for own in distribution.histograms)
        for name, distribution in traffic.distributions.items()
        if name in DELAYED_BY_PREFILL
    }
    return replace(traffic, distributions=traffic.distributions | delayed, adds_prefill=True)
