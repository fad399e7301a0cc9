"""Two workers and two web processes: is all the work done, none of it twice, and by both?"""

from collections.abc import Iterator
from dataclasses import replace

from tools.perf.load import findings
from tools.perf.load.figures import Figure, percentile, spread
from tools.perf.load.options import Options
from tools.perf.load.run import Run


def shared(options: Options) -> Iterator[Figure]:
    with Run(replace(options, nodes=options.nodes // 5, endpoints=options.endpoints // 5)) as run:
        run.set_up(webs=2)
        run.enrol(run.nodes)
        run.add_endpoints(run.nodes)
        run.choose_pages()
        run.start_reports(workers=2)
        run.start_the_rest()
        run.warm_up()
        workers = {name: pid for name, pid in run.pids.items() if name.startswith("worker")}
        run.engines.count_callers(list(workers.values()))
        period = run.measure(options.seconds or 60)
        callers = run.engines.callers()

        yield Figure("nodes", len(run.nodes), note=f"and {run.options.endpoints} endpoints")
        yield Figure("CPU of the server, in all", period.usage.cores(), "cores")
        yield from findings.cores(period)
        for name, pid in workers.items():
            yield Figure(f"probes made by {name}", callers[pid], "", ("at least", 1))
        for path, interval in findings.PROBE_SECONDS.items():
            gaps = findings.gaps(run.engines.arrivals(path), period.start, period.end)
            twice, note = sum(gap < interval / 2 for gap in gaps), f"seconds apart: {spread(gaps)}"
            yield Figure(f"{findings.PROBE_NAMES[path]} made twice", twice if gaps else None, "", ("exactly", 0), note)
        yield from findings.backlog(run, period)
        yield from findings.browser_updates(run, period)
        for number, url in enumerate(run.urls, 1):
            browsers = [browser for browser in run.browsers.all if browser.url == url]
            waits = findings.update_delays(run, browsers, period)
            name, note = f"report sent to browser of web-{number} updated, p95", f"{len(browsers)} browsers"
            yield Figure(name, percentile(waits, 95), "s", ("under", findings.BROWSER_SECONDS), note)
        yield from findings.work_done(run, period)
        yield from findings.nothing_lost(run)
