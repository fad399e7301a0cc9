"""What a server with no nodes and no endpoints writes to disk, in each mode."""

import time
from collections.abc import Iterator
from dataclasses import replace

from tools.perf.load import seeding, stored, usage
from tools.perf.load.figures import Figure
from tools.perf.load.options import Options
from tools.perf.load.run import Run

_DAY_SECONDS = 86400
_MAX_MB_A_DAY = 100
_SECONDS = 300  # PostgreSQL's interval between checkpoints, so that the period holds one
_AUTOVACUUM_SECONDS = 240  # in which a new PostgreSQL vacuums what initdb and the migrations left, a few MB once
_SETTLING_SECONDS = 40  # longer than the kernel holds back written pages


def idle(options: Options) -> Iterator[Figure]:
    """Measure both modes at once. Each has its own processes, and neither keeps the machine busy."""
    empty = replace(options, nodes=0, endpoints=0, browsers=0, profile=None)
    with Run(empty) as embedded, Run(empty) as distributed:
        embedded.set_up(embedded=True)
        distributed.set_up()
        for role in ("worker", "beat"):
            distributed.start_role(role, role)
        runs = {"embedded": embedded, "distributed": distributed}
        for run in runs.values():
            run.wait_until(lambda run=run: run.ask(stored.has_evaluated), "a first evaluation")
        time.sleep(_AUTOVACUUM_SECONDS)
        distributed.ask(seeding.checkpoint)
        time.sleep(_SETTLING_SECONDS)
        pids = {f"{mode} {name}": pid for mode, run in runs.items() for name, pid in run.pids.items()}
        before = {name: usage.written_bytes(pid) for name, pid in pids.items()}
        used = usage.watch(pids, options.seconds or _SECONDS)
        mb_a_day = {
            name: (usage.written_bytes(pid) - before[name]) / 1e6 * _DAY_SECONDS / used.seconds
            for name, pid in pids.items()
        }
    for mode in runs:
        names = [name for name in pids if name.startswith(mode)]
        shares = ", ".join(f"{name.removeprefix(mode).strip()} {mb_a_day[name]:.0f}" for name in names)
        total = sum(mb_a_day[name] for name in names)
        yield Figure(f"writes of an idle server, {mode}", total, "MB/day", ("under", _MAX_MB_A_DAY), shares)
        yield Figure(f"CPU of an idle server, {mode}", used.cores(*names), "cores")
