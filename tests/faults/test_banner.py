"""What Chromium shows while gpulse itself is in trouble. Each banner's screenshot is left in the test's folder."""

import signal

import pytest
from playwright.sync_api import expect

from tests.faults.disk import small_disk
from tests.faults.stack import GPULSE, Stack
from tests.support.browser import signed_in_page

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]


def shows(page, text, picture):
    expect(page.get_by_role("alert")).to_contain_text(text, timeout=60_000)
    page.screenshot(path=picture)


def clears(page):
    expect(page.locator("#stale")).to_be_hidden(timeout=90_000)
    expect(page.locator("#connection")).to_have_text("Live")


def test_a_backlog_no_evaluation_no_redis_and_no_database(tmp_path, cleanup):
    stack = cleanup(Stack(tmp_path))
    stack.open_distributed("worker 1")
    stack.add_agent("gpu-1", "celery").start()
    stack.settle()
    with signed_in_page(stack) as page:
        stack.kill("worker 1")
        for text in ("gpulse is behind", "check its workers"):
            shows(page, text, tmp_path / "worker.png")
        stack.revive("worker 1")
        clears(page)
        for service, text in {
            stack.redis: "Redis is not responding",
            stack.postgres: "database is not responding",
        }.items():
            service.stop(signal.SIGINT)
            shows(page, text, tmp_path / f"{type(service).__name__}.png")
            service.start()
            clears(page)


def test_a_full_disk(tmp_path, cleanup):
    disk = cleanup(small_disk(tmp_path / "data", 32))
    stack = cleanup(Stack(tmp_path, [*disk.prefix, *GPULSE]))
    stack.open_embedded()
    stack.add_agent("gpu-1").start()
    stack.settle()
    with signed_in_page(stack) as page:
        disk.fill(stack.roles["up"])
        shows(page, "disk is full", tmp_path / "disk.png")
        disk.empty(stack.roles["up"])
        clears(page)
