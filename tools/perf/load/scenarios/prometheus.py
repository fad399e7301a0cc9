"""CPU for one node's readings: gpulse taking reports, and Prometheus scraping the same values, side by side."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import httpx

from tests.support.services import free_port, require_program
from tools.perf.load import findings, seeding, stored
from tools.perf.load.exporters import Exporters
from tools.perf.load.figures import Figure, ratio
from tools.perf.load.nodes import INTERVAL_SECONDS
from tools.perf.load.options import Options
from tools.perf.load.run import Run
from tools.perf.load.subprocess_runner import run_in_subprocess

_RULES = Path(__file__).parents[1] / "prometheus-rules.yml"


def prometheus(options: Options) -> Iterator[Figure]:
    with Run(replace(options, browsers=0)) as run:
        run.set_up()
        exporters = run.enter_context(run_in_subprocess(Exporters, [node.server for node in run.nodes]))
        run.options = replace(run.options, endpoints=0)  # the nodes report their engines, and nothing probes them
        run.enrol(run.nodes)
        url = _start_prometheus(run, exporters.ports())
        with run.inside() as holder:
            # Packing comes once in ten minutes. It is kept out of this period, and measured whole after it.
            holder(stored.hold_packing)
            run.start_reports()
            run.start_the_rest()
            run.warm_up()
            period = run.measure(options.seconds or 120)
            facts = list(_what_prometheus_did(url, len(run.nodes)))
            ours = [name for name in period.usage.cpu_seconds if name != "prometheus"]
            run.stop("prometheus")
            run.stop_load()
            run.stop("beat")
            if run.ask(stored.packed_windows):
                raise RuntimeError("history was packed during the period, and would be counted twice")
        facts += [*findings.backlog(run, period), *findings.work_done(run, period), *findings.nothing_lost(run)]
        run.stop(*run.roles)
        run.ask(stored.drop_points)
        packing_ms = findings.packing_ms_a_report(run, run.nodes, seeding.window_start(run.reports_began))

        scrapes, seconds = exporters.scrapes_between(period.start, period.end), period.usage.cpu_seconds
        parts = {name: 1000 * seconds[name] / period.reports for name in ours} | {"packing": packing_ms}
        theirs = ratio(1000 * seconds["prometheus"], scrapes)
        yield Figure("CPU a report, gpulse over Prometheus", ratio(sum(parts.values()), theirs), "", ("at most", 1))
        shares = ", ".join(f"{name} {cost:.2f}" for name, cost in parts.items())
        yield Figure("CPU a report, gpulse", sum(parts.values()), "ms", note=shares)
        yield Figure("CPU a scrape, Prometheus", theirs, "ms", note=f"rules every {INTERVAL_SECONDS} s")
        yield Figure("PSS of gpulse, with Redis and PostgreSQL", period.usage.total_pss_mb(*ours)[-1][1], "MB")
        yield Figure("PSS of Prometheus", period.usage.total_pss_mb("prometheus")[-1][1], "MB")
        yield Figure("scrapes, of the reports sent", 100 * scrapes / period.reports, "%", ("at least", 98))
        yield from facts


def _start_prometheus(run: Run, ports: list[int]) -> str:
    config = {
        "global": dict.fromkeys(("scrape_interval", "evaluation_interval"), f"{INTERVAL_SECONDS}s"),
        "rule_files": [str(_RULES)],
        "scrape_configs": [{"job_name": "nodes", "static_configs": [{"targets": [f"127.0.0.1:{p}" for p in ports]}]}],
    }
    (path := run.folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={path}", f"--storage.tsdb.path={run.folder / 'tsdb'}", f"--web.listen-address={address}"]
    run.start("prometheus", [require_program("prometheus", package="prometheus"), *flags])
    return f"http://{address}"


def _what_prometheus_did(url: str, targets: int) -> Iterator[Figure]:
    with httpx.Client(base_url=f"{url}/api/v1", trust_env=False, timeout=120) as api:

        def value_of(query: str) -> float | None:
            result = api.get("/query", params={"query": query}).json()["data"]["result"]
            return float(result[0]["value"][1]) if result else None

        yield Figure("Prometheus's targets that are up", value_of("sum(up)"), "", ("exactly", targets))
        yield Figure("values a scrape", value_of("avg(scrape_samples_scraped)"))
        rules = api.get("/rules").json()["data"]["groups"][0]["rules"]
    active = ", ".join(f"{len(rule['alerts'])} {rule['name']}" for rule in rules if rule["alerts"])
    working = sum(rule["health"] == "ok" for rule in rules)
    yield Figure("Prometheus's rules that work", working, "", ("exactly", len(rules)), f"pending or firing: {active}")
