"""Five times the nodes, with the same endpoints, every rule, and one whole round of packing. Is there a backlog?"""

import os
from collections.abc import Iterator
from dataclasses import replace

from tools.perf.load import findings, seeding, stored
from tools.perf.load.figures import Figure
from tools.perf.load.nodes import GPUS
from tools.perf.load.options import Options
from tools.perf.load.run import Run

_FACTOR = 5
_BROWSERS = 5


def large(options: Options) -> Iterator[Figure]:
    with Run(replace(options, nodes=_FACTOR * options.nodes, browsers=min(options.browsers, _BROWSERS))) as run:
        run.set_up()
        run.enrol(run.nodes)
        run.choose_pages()
        with run.packing_held():
            # The window that is seeded is whole, so the period holds at least one round of packing.
            end = seeding.window_start(run.began)
            run.note("seeding ten minutes of history")
            run.ask(seeding.node_points, range(len(run.nodes)), end - seeding.WINDOW_SECONDS, end)
            run.start_reports()
            run.add_endpoints(run.nodes)
            run.start_the_rest()
            run.warm_up()
        period = run.measure(options.seconds or seeding.WINDOW_SECONDS)
        packed = 100 * run.ask(stored.packed_windows) / len(run.nodes)

        note = f"and {options.endpoints} endpoints, on {len(os.sched_getaffinity(0))} cores"
        yield Figure("GPUs", len(run.nodes) * GPUS, note=note)
        yield Figure("CPU of the server, in all", period.usage.cores(), "cores")
        yield from findings.cores(period)
        yield from findings.backlog(run, period)
        yield Figure("history packed, of one round", packed, "%", ("at least", 100))
        yield findings.probe_timing_error(run, range(options.endpoints), period)
        yield from findings.memory(period, run.roles)
        for figure in findings.browser_updates(run, period):
            yield replace(figure, target=None) if figure.unit == "s" else figure  # pages slow down by design
        yield from findings.work_done(run, period)
        yield from findings.nothing_lost(run)
