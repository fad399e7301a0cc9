"""One installation three times: a tenth of the fleet, the same with ten times its history, then the whole fleet."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tools.perf.load import findings, pages, seeding
from tools.perf.load.figures import Figure
from tools.perf.load.nodes import Node
from tools.perf.load.options import Options
from tools.perf.load.run import Run
from tools.perf.load.seeding import WINDOW_SECONDS

_WINDOWS = 30  # of raw history for each node, at first
_SAME = 1.25  # for work that has not grown: runs this short differ by up to a quarter
_LOADS = 21
_CPU, _PACKING = "CPU of the server", "CPU to pack a report"
_UNITS = {_CPU: "cores", _PACKING: "ms"}


def scaling(options: Options) -> Iterator[Figure]:
    with Run(replace(options, browsers=0, warm_up=options.warm_up // 2)) as run:
        run.set_up()
        tenth, rest = run.nodes[::10], [node for node in run.nodes if node.number % 10]
        run.enrol(tenth)
        run.add_endpoints(tenth)
        run.enter_context(run.packing_held())  # or it could fall into one period and not another
        end = seeding.window_start(run.began) - 2 * WINDOW_SECONDS  # the two that follow are for timing packing
        _seed(run, tenth, end)
        run.start_reports()
        run.start_the_rest()
        run.warm_up()
        small = _costs(run) | _reading_ms(run, 1)
        small[_PACKING] = findings.packing_ms_a_report(run, tenth, end + WINDOW_SECONDS, vacuum=False)

        _add_ballast(run, tenth, end, range(_WINDOWS, 10 * _WINDOWS))
        older = _costs(run) | _reading_ms(run, 10)
        older[_PACKING] = findings.packing_ms_a_report(run, tenth, end + 2 * WINDOW_SECONDS, vacuum=False)
        for name in small:
            is_longer = name in (pages.NODE_VIEW, pages.FLEET_VIEW)
            what = {pages.NODE_VIEW: "a node's charts", pages.FLEET_VIEW: "the fleet's chart"}.get(name, name)
            yield _growth(f"ten times the history: {what}", small[name], older[name], name, 10 if is_longer else _SAME)

        run.enrol(rest)
        run.add_endpoints(rest)
        run.take_in_first_reports()
        run.warm_up()
        whole = _costs(run) | _reading_ms(run, 10)
        for name in whole:
            yield _growth(f"ten times the nodes: {name}", older[name], whole[name], name, 10)
        yield from findings.backlog(run, run.last_period)
        yield from findings.work_done(run, run.last_period)


def _seed(run: Run, nodes: Sequence[Node], end: float) -> None:
    run.note("seeding history")
    run.ask(seeding.fleet_totals, len(nodes), 30, end)
    run.ask(seeding.node_points, [0], end - pages.DAY_SECONDS, end)
    run.ask(seeding.pack, end)
    _add_ballast(run, nodes, end, range(_WINDOWS))


def _add_ballast(run: Run, nodes: Sequence[Node], end: float, windows: range) -> None:
    run.ask(seeding.ballast, 0, [node.number for node in nodes[1:]], end, windows)
    run.ask(seeding.vacuum)
    run.ask(seeding.checkpoint)


def _costs(run: Run) -> dict[str, float]:
    return {_CPU: run.measure(run.options.seconds or 30).usage.cores()}


def _reading_ms(run: Run, tenths: int) -> dict[str, float]:
    """Return the median time to read that many tenths of a node's day, and of the fleet's 30 days."""
    views = {
        "overview": ["/"],
        pages.NODE_VIEW: [f"/api/v1/history/nodes/{run.nodes[0].name}?range={144 * tenths}m"],
        pages.FLEET_VIEW: [f"/api/v1/fleet/history?range={3 * tenths}d"],
    }
    with pages.client_of(run) as client:
        return {
            name: statistics.median(pages.load_ms(client, routes) for _ in range(_LOADS))
            for name, routes in views.items()
        }


def _growth(title: str, before: float, after: float, name: str, most: float) -> Figure:
    note = f"from {before:.3g} to {after:.3g} {_UNITS.get(name, 'ms')}"
    return Figure(title, after / before, "times", ("at most", most), note)
