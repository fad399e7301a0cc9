"""The bytes that Chromium downloads for a page with charts: with an empty cache, and on a later visit."""

import time
from collections.abc import Iterator
from dataclasses import replace

from playwright.sync_api import sync_playwright

from tests.support.browser import launch_chromium
from tools.perf.load import pages
from tools.perf.load.figures import Figure
from tools.perf.load.nodes import node_name
from tools.perf.load.options import Options
from tools.perf.load.run import Run

_TARGETS_KB = {"first": 1600, "later": 100}
_PAUSE_SECONDS = 65  # longer than a file without a hash in its name is cached
_TRANSFERS = """() => [...performance.getEntriesByType("navigation"), ...performance.getEntriesByType("resource")]
    .map((entry) => [entry.transferSize, new URL(entry.name).pathname])"""


def transfer(options: Options) -> Iterator[Figure]:
    with Run(replace(options, nodes=10, endpoints=1, browsers=0)) as run, sync_playwright() as playwright:
        run.set_up(embedded=True)
        run.enrol(run.nodes)
        run.start_reports()
        run.take_in_first_reports()
        pages.seed(run, [], [])
        page = launch_chromium(playwright).new_page(base_url=run.urls[0])
        name, _, value = run.cookie.partition("=")
        page.context.add_cookies([{"name": name, "value": value, "url": run.urls[0]}])
        for visit, most_kb in _TARGETS_KB.items():
            time.sleep(_PAUSE_SECONDS if visit == "later" else 0)
            page.goto(f"/nodes/{node_name(0)}")
            page.locator("figure .main-svg").first.scroll_into_view_if_needed()
            page.wait_for_load_state("networkidle")
            transfers = sorted(page.evaluate(_TRANSFERS), reverse=True)
            largest = ", ".join(f"{path} {size / 1000:,.0f}" for size, path in transfers[:3])
            total_kb = sum(size for size, _ in transfers) / 1000
            yield Figure(f"{visit} load of a node's page", total_kb, "kB", ("under", most_kb), largest)
            page.goto("about:blank")
