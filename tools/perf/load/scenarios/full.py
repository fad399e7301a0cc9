"""The whole load on one installation. `full` and `hang` are its phases."""

import time
from collections.abc import Collection, Iterator

from tools.perf.load import findings, pages, seeding, stored
from tools.perf.load.figures import Figure
from tools.perf.load.options import Options
from tools.perf.load.run import Run
from tools.perf.load.scenarios.hang import hang

PHASES = ("full", "hang")
_PACKED_WITHIN_SECONDS = 180  # of a window's end


def phases(options: Options, wanted: Collection[str]) -> Iterator[tuple[str, Figure]]:
    with Run(options) as run:
        run.set_up()
        run.enrol(run.nodes)
        watched = run.choose_pages()
        with run.packing_held():
            run.start_reports()
            run.add_endpoints(run.nodes)
            if "full" in wanted:
                pages.seed(run, *watched)
                run.fill_window()
        run.start_the_rest()
        run.warm_up()
        if "full" in wanted:
            run.ask(seeding.earlier_probes)
            views = pages.find_views(run)
            yield from (("full", figure) for figure in pages.timings(run, views))
            yield from (("full", figure) for figure in _steady(run))
        if "hang" in wanted:
            yield from (("hang", figure) for figure in hang(run))
        first = next(phase for phase in PHASES if phase in wanted)
        yield from ((first, figure) for figure in findings.nothing_lost(run))
        if "full" in wanted:
            yield from (("full", figure) for figure in pages.query_counts(run, views))


def _steady(run: Run) -> Iterator[Figure]:
    packed_before = _once_packing_rests(run)
    period = run.measure(run.options.seconds or seeding.WINDOW_SECONDS)
    packed = run.ask(stored.packed_windows) - packed_before
    yield Figure("CPU of the server, in all", period.usage.cores(), "cores", ("under", 1))
    yield from findings.cores(period)
    yield from findings.backlog(run, period)
    # PostgreSQL fills its buffers up to a fixed size, and Redis forks to rewrite its log.
    yield from findings.memory(period, run.roles)
    yield from findings.browser_updates(run, period)
    yield findings.probe_timing_error(run, range(run.options.endpoints), period)
    yield from findings.work_done(run, period)
    share = 100 * packed / (len(run.nodes) * period.usage.seconds / seeding.WINDOW_SECONDS)
    note = f"{packed:,} windows of a node; packing comes every ten minutes, so a shorter run has none or too much"
    yield Figure("history packed, of the steady rate", share, "%", ("at least", 98), note)


def _once_packing_rests(run: Run) -> int:
    """Wait until packing has finished, so that the next ten minutes hold exactly one whole round of it."""
    if not run.options.seconds:
        time.sleep(max(0, _PACKED_WITHIN_SECONDS - time.time() % seeding.WINDOW_SECONDS))
    packed, pause = run.ask(stored.packed_windows), 2
    while True:
        time.sleep(pause)
        if packed == (packed := run.ask(stored.packed_windows)):
            return packed
        pause = 10
