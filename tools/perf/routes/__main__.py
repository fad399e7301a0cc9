"""Measures the CPU, peak memory and bytes of every page, API route, CSV and command. See docs/performance.md.

Run it as `.venv/bin/python -m tools.perf.routes`. It seeds a simulated fleet at each size, in databases of its own. The
exit status is 1 if a request failed or missed a target.
"""

import argparse
import json
import resource
import shutil
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from gpulse.server.startup import load_django, open_database
from tools.perf.load.nodes import GPUS
from tools.perf.load.stack import Stack, say
from tools.perf.load.subprocess_runner import run_in_subprocess
from tools.perf.routes.cost import Cost

MAX_CPU_SECONDS = 0.5
GPUS_PER_ENDPOINT = 20
_NOISE = 1.25  # runs on a shared machine differ by up to a quarter
_MIN_JUDGED_SECONDS = 0.1  # below this, growth is lost in the noise


def measure(gpus: int, database: str, options: argparse.Namespace) -> list[Cost]:
    from tools.perf.load.engines import Engines
    from tools.perf.routes import commands, fleet, requests

    endpoints = gpus // GPUS_PER_ENDPOINT
    with Stack() as stack, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # it never listens, so requests to a receiver or an exporter are refused at once
        closed_url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        servers = stack.enter_context(run_in_subprocess(Engines, fleet.engine_count(endpoints))).servers()
        data, kept = Path(stack.env["GPULSE_DATA_DIR"]), None
        if database == "postgresql":
            stack.start_postgres()
        elif options.keep:
            kept, stack.env["GPULSE_SECRET_KEY"] = options.keep / str(gpus), "the key of a simulated fleet" * 2
        if is_seeded := kept and kept.exists():
            shutil.copytree(kept, data)
        with stack.inside() as ask:
            ask(open_database)
            if not is_seeded:
                say(f"Seeding {gpus:,} GPUs on {database}")
                (data / "now").write_text(ask(fleet.seed, gpus // GPUS, endpoints, servers, closed_url).isoformat())
        if kept and not is_seeded:
            shutil.copytree(data, kept)
        say(f"Measuring {gpus:,} GPUs on {database}")
        now = datetime.fromisoformat((data / "now").read_text())
        with stack.inside() as ask:
            postgres = stack.pids.get("postgres")
            costs = ask(requests.measure_requests, now, closed_url, options.only, postgres, options.profile)
        return [*costs, *commands.measure_commands(stack, now, f"http://127.0.0.1:{servers[0].port}", options.only)]


def misses(costs: Mapping[int, Cost]) -> list[str]:
    """Return the ways in which one request failed or missed a target, given its cost by number of GPUs."""
    (fewest, small), (most, large) = min(costs.items()), max(costs.items())
    found = list(dict.fromkeys(f"FAILED: {cost.failure}" for cost in costs.values() if cost.failure))
    if large.cpu_seconds >= MAX_CPU_SECONDS and not large.is_bulk:
        found.append(f"MISSED: under {MAX_CPU_SECONDS} s")
    if large.cpu_seconds > max(_MIN_JUDGED_SECONDS, _NOISE * small.cpu_seconds * most / fewest):
        found.append("MISSED: grows faster than the fleet")
    return found


def print_table(database: str, rows: Sequence[Mapping[int, Cost]]) -> None:
    sizes = sorted(rows[0])
    print(f"\n{database}: CPU-ms by GPUs; then, for the most GPUs, a repeat's CPU-ms, peak MB and kB")
    print(*(f"{heading:>7}" for heading in (*(f"{gpus:,}" for gpus in sizes), "repeat", "MB", "kB")))
    for costs in sorted(rows, key=lambda costs: -costs[sizes[-1]].cpu_seconds):
        large = costs[sizes[-1]]
        repeat = large.repeat_cpu_seconds and 1000 * large.repeat_cpu_seconds
        figures = [*(1000 * costs[gpus].cpu_seconds for gpus in sizes), repeat, large.peak_mb, large.size / 1000]
        print(*(" " * 7 if value is None else f"{value:7,.0f}" for value in figures), "", large.name, *misses(costs))


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    databases = ["sqlite", "postgresql"]
    parser.add_argument("--gpus", type=int, nargs="+", default=[1000, 10_000], help="at least 800; default: 1000 10000")
    parser.add_argument("--database", choices=databases, nargs="+", default=databases)
    parser.add_argument("--only", default="", metavar="REGEX", help="such as 'GET /api/v1/cost|gpulse status'")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="keeps the seeded SQLite fleets for later runs")
    parser.add_argument("--profile", action="store_true", help="print each request's profile, which inflates its CPU")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if min(options.gpus) < 800:
        parser.error("--gpus must be at least 800, for the fleet to have every kind of fault")
    return options


def main() -> int:
    options = read_arguments()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    load_django()  # only so that the other modules can be imported: this process opens no database
    results, has_missed = [], False
    for database in options.database:
        by_size = [measure(gpus, database, options) for gpus in options.gpus]
        rows = [dict(zip(options.gpus, costs, strict=True)) for costs in zip(*by_size, strict=True)]
        has_missed |= any(map(misses, rows))
        results += [{"database": database, "gpus": n, **asdict(cost)} for row in rows for n, cost in row.items()]
        if not options.json:
            print_table(database, rows)
    if options.json:
        print(json.dumps({"simulated": True, "costs": results}, indent=1))
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
