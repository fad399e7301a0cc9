"""CPU for one node's readings: gpulse taking reports, beside each of its peers in turn scraping the same values."""

from collections.abc import Iterator
from dataclasses import replace

from tools.perf.load import findings, seeding, stored
from tools.perf.load.exporters import Exporters
from tools.perf.load.figures import Figure, ratio
from tools.perf.load.options import Options
from tools.perf.load.peers import PEERS, PROMETHEUS
from tools.perf.load.run import Run
from tools.perf.load.subprocess_runner import run_in_subprocess

_TARGET = 0.25


def prometheus(options: Options) -> Iterator[Figure]:
    with Run(replace(options, browsers=0)) as run:
        run.set_up()
        exporters = run.enter_context(run_in_subprocess(Exporters, [node.server for node in run.nodes]))
        run.options = replace(run.options, endpoints=0)  # the nodes report their engines, and nothing probes them
        run.enrol(run.nodes)
        periods, checks = {}, []
        with run.packing_held():  # packing comes once in ten minutes, so it is measured whole, afterwards
            run.start_reports()
            run.start_the_rest()
            ours = list(run.pids)
            for name, start in PEERS.items():
                peer = start(run, exporters.ports())
                run.warm_up()
                periods[name] = peer, run.measure(options.seconds or 60)
                checks += peer.work_done(name, len(run.nodes))
                run.stop(*peer.processes)
            checks += [*findings.backlog(run, run.last_period), *findings.work_done(run, run.last_period)]
            run.stop_load()
            run.stop(*run.roles)
        checks += findings.nothing_lost(run)
        run.ask(stored.drop_points)
        packing_ms = findings.packing_ms_a_report(run, run.nodes, seeding.window_start(run.reports_began))

        for name, (peer, period) in periods.items():
            scrapes, seconds = exporters.scrapes_between(period.start, period.end), period.usage.cpu_seconds
            parts = {part: 1000 * seconds[part] / period.reports for part in ours} | {"packing": packing_ms}
            theirs = ratio(1000 * sum(seconds[process] for process in peer.processes), scrapes)
            target = ("at most", _TARGET) if name == PROMETHEUS else None
            yield Figure(f"CPU a report, gpulse over {name}", ratio(sum(parts.values()), theirs), "", target)
            shares = ", ".join(f"{part} {cost:.2f}" for part, cost in parts.items())
            yield Figure("CPU a report, gpulse", sum(parts.values()), "ms", note=shares)
            yield Figure(f"CPU a scrape, {name}", theirs, "ms")
            yield Figure("PSS of gpulse, with Redis and PostgreSQL", period.usage.total_pss_mb(*ours)[-1][1], "MB")
            yield Figure(f"PSS of {name}", period.usage.total_pss_mb(*peer.processes)[-1][1], "MB")
            yield Figure("scrapes, of the reports sent", 100 * scrapes / period.reports, "%", ("at least", 98))
        yield from checks
