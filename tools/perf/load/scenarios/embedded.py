"""`gpulse up` on SQLite, with a tenth of the fleet reporting by HTTP."""

from collections.abc import Iterator
from dataclasses import replace

from tools.perf.load import findings, pages, seeding, stored
from tools.perf.load.figures import Figure
from tools.perf.load.nodes import GPUS
from tools.perf.load.options import Options
from tools.perf.load.run import Run


def embedded(options: Options) -> Iterator[Figure]:
    with Run(replace(options, nodes=options.nodes // 10, endpoints=options.endpoints // 10, browsers=0)) as run:
        run.set_up(embedded=True)
        run.enrol(run.nodes)
        run.add_endpoints(run.nodes)
        # So that its memory is that of a server which has packed history and shown pages.
        end = seeding.window_start(run.began)
        run.ask(seeding.node_points, range(len(run.nodes)), end - seeding.WINDOW_SECONDS, end)
        run.start_reports()
        run.start_the_rest()
        run.warm_up()
        run.wait_until(lambda: run.ask(stored.packed_windows) >= len(run.nodes), "the server to pack history")
        with pages.client_of(run) as client:
            for routes in pages.find_views(run).values():
                pages.load_ms(client, routes)
        with run.packing_held():
            period = run.measure(options.seconds or 60)
            packing_ms = findings.packing_ms_a_report(run, run.nodes, end - seeding.WINDOW_SECONDS)

        packing = packing_ms / 1000 * period.reports / period.usage.seconds
        yield Figure("GPUs", len(run.nodes) * GPUS, note=f"and {run.options.endpoints} endpoints")
        note = f"of which {packing:.4f} for packing, measured apart"
        yield Figure("CPU of the server", period.usage.cores() + packing, "cores", ("under", 0.25), note)
        # PSS would divide its libraries with the benchmark's own Python processes.
        note = f"PSS {period.usage.total_pss_mb()[-1][1]:.0f} MB"
        yield Figure("peak RSS of all its processes", period.usage.peak_rss_mb["server"], "MB", ("under", 250), note)
        yield from findings.work_done(run, period)
        yield from findings.nothing_lost(run)
