"""A fifth of the endpoints accept connections and answer nothing. What does that do to the probes of the rest?"""

import time
from collections.abc import Iterator

from tools.perf.load import findings, stored
from tools.perf.load.figures import Figure, percentile, spread
from tools.perf.load.run import Run

_TICK_SECONDS = 1  # probes start on a tick, so one may be late by this much


def hang(run: Run) -> Iterator[Figure]:
    seconds = min(run.options.seconds or 90, 90)  # longer than a generation probe's deadline
    hung = set(range(4, run.options.endpoints, 5))
    others = [number for number in range(run.options.endpoints) if number not in hung]
    time.sleep(max(0, run.warm_since + seconds - time.time()))
    run.engines.hang(hung)
    during = run.measure(seconds)
    run.engines.hang(())
    spans = {"before": (during.start - seconds, during.start), "during": (during.start, during.end)}

    yield Figure("endpoints that hang", len(hung), note=f"of {run.options.endpoints}")
    for path, interval in findings.PROBE_SECONDS.items():
        every = run.engines.arrivals(path)
        arrivals = [every[number] for number in others]
        for when, (start, end) in spans.items():
            # A probe that is overdue at the end counts too.
            gaps = findings.gaps(arrivals, start, end)
            waits = [end - max((at for at in times if at < end), default=run.reports_began) for times in arrivals]
            gaps += [wait for wait in waits if wait > interval]
            target = ("at most", interval + _TICK_SECONDS) if when == "during" else None
            name = f"interval of the others' {findings.PROBE_NAMES[path]} {when}, p95"
            yield Figure(name, percentile(gaps, 95), "s", target, spread(gaps))
    ttfts = [[ms for *_, ms in run.ask(stored.probe_ttfts_ms, others, *span)] for span in spans.values()]
    for name, percent, target in (("median", 50, ("under", 5)), ("p95", 95, None)):
        earlier, later = (percentile(times, percent) for times in ttfts)
        shift = None if earlier is None or later is None else abs(later - earlier)
        note = "" if shift is None else f"from {earlier:.1f} to {later:.1f} ms, of {len(ttfts[0])} and {len(ttfts[1])}"
        yield Figure(f"move of the others' measured TTFT, {name}", shift, "ms", target, note)
    yield findings.probe_timing_error(run, others, during)
    yield Figure("CPU of the server meanwhile", during.usage.cores(), "cores")
