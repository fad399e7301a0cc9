"""The figures that several scenarios share."""

import re
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise

from endpoints.spec import Timing
from tools.perf.load import seeding, stored, usage
from tools.perf.load.browsers import MARKED_OVERVIEW, Browser, delays
from tools.perf.load.engines import CHECK_PATH, GENERATION_PATH
from tools.perf.load.figures import Figure, percentile, ratio, spread
from tools.perf.load.nodes import INTERVAL_SECONDS, Node
from tools.perf.load.run import ROLES, Period, Run

PROBE_SECONDS = {
    CHECK_PATH: Timing().interval.total_seconds(),
    GENERATION_PATH: Timing().probe_interval.total_seconds(),
}
PROBE_NAMES = {CHECK_PATH: "checks", GENERATION_PATH: "generation probes"}
FLAT_MB_A_MINUTE = 1
BROWSER_SECONDS = 2
_ERROR = re.compile(r"^(\S+ \S+) (?:ERROR|CRITICAL) (.*)", re.MULTILINE)


def cores(period: Period) -> Iterator[Figure]:
    for name in period.usage.cpu_seconds:
        yield Figure(f"CPU of {name}", period.usage.cores(name), "cores")
    yield Figure("CPU of the load generator, not counted", period.load_cores, "cores")


def memory(period: Period, judged: Sequence[str]) -> Iterator[Figure]:
    growth = period.usage.growth_mb_a_minute
    yield Figure(f"memory growth of {', '.join(judged)}", growth(*judged), "MB/min", ("under", FLAT_MB_A_MINUTE))
    for name, points in period.usage.pss_mb.items():
        sizes = [size for _, size in points]
        note = f"{sizes[0]:.0f} at first, {max(sizes):.0f} at most, {growth(name):+.2f} MB/min"
        yield Figure(f"PSS of {name} at the end", sizes[-1], "MB", note=note)


def queue_seconds(run: Run, period: Period) -> list[float]:
    """Return the queue's length after each push, in seconds' worth of reports."""
    depths = [depth for at, depth in run.broker.depths if period.start <= at < period.end] if run.broker else []
    return [depth * period.usage.seconds / len(depths) for depth in depths]


def backlog(run: Run, period: Period) -> Iterator[Figure]:
    """Return the backlog figures. There is no backlog if every report is stored before its node sends the next."""
    waits = queue_seconds(run, period)
    note = f"as seconds' worth of reports: {spread(waits)}"
    yield Figure("backlog, p95", percentile(waits, 95), "s", ("under", BROWSER_SECONDS), note)
    yield Figure("backlog, at most", max(waits, default=None), "s", ("under", INTERVAL_SECONDS))


def work_done(run: Run, period: Period) -> Iterator[Figure]:
    """Return figures that show whether all probes and reports were handled. A low CPU cost means nothing otherwise."""
    due = period.usage.seconds * len(run.nodes) / INTERVAL_SECONDS
    yield Figure("reports sent, of those due", 100 * period.reports / due, "%", ("at least", 98), f"{period.reports:,}")
    if count := run.options.endpoints:
        for path, seconds in PROBE_SECONDS.items():
            made = sum(period.start <= at < period.end for times in run.engines.arrivals(path) for at in times)
            # Where they come together, the period's edge can cut off one of each endpoint's.
            least = 98 * (period.usage.seconds // seconds - 1) * seconds / period.usage.seconds
            share = ratio(100 * made, count * period.usage.seconds / seconds)
            name = f"{PROBE_NAMES[path]} made, of those due"
            yield Figure(name, share, "%", ("at least", round(least)) if least > 0 else None, f"{made:,}")
        linked = run.ask(stored.serving_and_linked)
        yield Figure("endpoints serving, and linked to their engines", linked, "", ("exactly", count))
    incidents = run.ask(stored.open_incidents)
    yield Figure("open incidents", incidents.total(), note=", ".join(f"{n} {rule}" for rule, n in incidents.items()))


def probe_timing_error(run: Run, endpoints: Sequence[int], period: Period) -> Figure:
    """Return how far the TTFTs that gpulse stored are from the stand-in engines' own times for those probes."""
    truths, errors = run.engines.ttfts_ms(), []
    for number, at, ttft_ms in run.ask(stored.probe_ttfts_ms, endpoints, period.start, period.end):
        _, true_ms = min((abs(arrived_at - at), true_ms) for arrived_at, true_ms in truths[number])
        errors.append(abs(ttft_ms - true_ms))
    return Figure("error of the probes' TTFT, p95", percentile(errors, 95), "ms", ("under", 5), spread(errors))


def update_delays(run: Run, browsers: Sequence[Browser], period: Period) -> list[float]:
    found, now = [], time.time()
    for browser in browsers:
        for name in browser.marked_nodes:
            sent = [mark for mark in run.reporters.marks.get(name, []) if mark[0] >= period.start]
            waits = delays(sent, list(browser.seen[name]), now)
            found += [wait for (at, _), wait in zip(sent, waits, strict=True) if at < period.end]
    return found


def browser_updates(run: Run, period: Period) -> Iterator[Figure]:
    if not run.browsers.all:
        return
    time.sleep(max(0, period.end + 2 * BROWSER_SECONDS - time.time()))  # the last reports are still on their way
    for name, is_overview in (("node page", False), ("overview", True)):
        waits = update_delays(run, [b for b in run.browsers.all if (b.page == MARKED_OVERVIEW) == is_overview], period)
        p95 = percentile(waits, 95)
        yield Figure(f"report sent to {name} updated, p95", p95, "s", ("under", BROWSER_SECONDS), spread(waits))
    failures = [failure for browser in run.browsers.all for failure in browser.failures]
    yield Figure("browsers' sockets and requests that failed", len(failures), "", ("exactly", 0), "".join(failures[:1]))


def nothing_lost(run: Run) -> Iterator[Figure]:
    """Stop the load, and check that every report was stored."""
    run.stop_load()
    sent, refusals = len(run.reporters.sent), run.reporters.refusals
    kept, copies = run.ask(stored.copies_of_reports, [node.run_id for node in run.nodes], run.reports_began)
    yield Figure("reports stored", kept, "", ("exactly", sent), "the target is the number sent")
    yield Figure("reports stored twice", copies, "", ("exactly", 0))
    yield Figure("reports refused", len(refusals), "", ("exactly", 0), "".join(refusals[:1]))
    logs = [path.read_text(errors="replace") for path in run.logs.glob("*.log") if path.name.startswith(ROLES)]
    # Before the reports began there was no worker, which the watchdog rightly calls an error.
    began = f"{seeding.moment(run.reports_began):%Y-%m-%d %H:%M:%S}"
    errors = [error for log in logs for at, error in _ERROR.findall(log) if at >= began]
    yield Figure("errors in gpulse's logs", len(errors), "", ("exactly", 0), "".join(errors[:1])[:200])


def gaps(arrivals: Sequence[Sequence[float]], start: float, end: float) -> list[float]:
    """Return the seconds between each engine's consecutive requests in this period."""
    return [later - earlier for times in arrivals for earlier, later in pairwise(times) if start <= later < end]


def packing_ms_a_report(run: Run, nodes: Sequence[Node], end: float, *, vacuum: bool = True) -> float:
    """Return the CPU per report, PostgreSQL's included, to pack the window that ends at that time."""

    def database_seconds() -> float:
        return usage.cpu_seconds(run.pids["postgres"]) if "postgres" in run.pids else 0

    run.note("packing a whole window")
    run.ask(seeding.node_points, [node.number for node in nodes], end - seeding.WINDOW_SECONDS, end)
    run.ask(seeding.vacuum)
    before = database_seconds()
    seconds = run.ask(seeding.pack, end)
    if vacuum:
        run.ask(seeding.vacuum)
    return 1000 * (seconds + database_seconds() - before) / (len(nodes) * seeding.WINDOW_SECONDS / INTERVAL_SECONDS)
