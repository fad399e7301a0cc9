"""From a reading in NVML to a figure in Chromium, through real processes."""

import json
import re
import signal
import time

import pytest
from playwright.sync_api import expect

from tests.support.browser import signed_in_page
from tests.support.nvml import FakeNvml, card, default_uuid

BYTES_LOADED = "performance.getEntries().reduce((sum, entry) => sum + (entry.transferSize ?? 0), 0)"


@pytest.mark.parametrize("transport", ["http", "celery"])
def test_a_browser_sees_an_agents_reading_change_without_a_reload(gpulse, tmp_path, transport):
    if transport == "celery":
        gpulse.use_redis_and_postgres()
    nvml = FakeNvml(tmp_path / "nvml")
    nvml.set_gpus([card(used_mib=10240, temperature=41), card()])
    gpulse.serve("up", "--no-agent")
    gpulse.start_agent(nvml)

    with signed_in_page(gpulse) as page:
        page.evaluate("window.sameDocument = true")
        overview_bytes = page.evaluate(BYTES_LOADED)
        tile = page.locator(f'[data-gpu="{default_uuid(0)}"]')
        expect(tile).to_contain_text("10.0/79.6 GiB")
        nvml.set_gpus([card(used_mib=61440, temperature=77), card()])
        expect(tile).to_contain_text("60.0/79.6 GiB")
        expect(tile).to_contain_text("77°C")
        assert page.evaluate("window.sameDocument")

        tile.click()
        expect(page.locator('[data-metric="temperature_celsius"] .scatterlayer .trace')).to_have_count(2)
        expect(page.get_by_text("Compute capability").first).to_be_visible()  # the link has opened the GPU's row
        nvml.set_gpus([card(temperature=55), card()])
        expect(page.locator("details.gpu").first).to_contain_text("55°C")
        expect(page.get_by_text("Compute capability").first).to_be_visible()

        assert 1_000_000 < overview_bytes + page.evaluate(BYTES_LOADED) < 1_550_000  # sign-in loaded the styles
        page.reload()
        expect(page.locator('[data-metric="temperature_celsius"] .scatterlayer .trace')).to_have_count(2)
        assert page.evaluate(BYTES_LOADED) < 100_000

    node = gpulse.wait_for_item("nodes", name="gpu-1")
    assert (node["transport"], node["driver_version"], node["cuda_version"]) == (transport, "590.48.01", "13.1")
    assert "Traceback" not in gpulse.output


def test_a_page_says_it_is_stale_while_the_server_is_away_and_then_catches_up(gpulse, tmp_path):
    nvml = FakeNvml(tmp_path / "nvml")
    server = gpulse.serve("up", "--no-agent")
    gpulse.start_agent(nvml)
    with signed_in_page(gpulse) as page:
        expect(page.locator("[data-gpu]")).to_contain_text("35°C")
        server.send_signal(signal.SIGKILL)
        expect(page.get_by_role("alert")).to_contain_text(re.compile("Stale.*connection to gpulse is lost"))
        nvml.set_gpus([card(temperature=66)])

        gpulse.serve("up", "--no-agent")
        expect(page.locator("[data-gpu]")).to_contain_text("66°C")
        expect(page.locator("#connection")).to_have_text("Live")
        expect(page.locator("#stale")).to_be_hidden()
    assert gpulse.output.count("Password:") == 1


def test_separate_roles_share_the_work_and_the_page_says_when_they_stop(gpulse, tmp_path):
    gpulse.use_redis_and_postgres()
    gpulse.env["GPULSE_SECRET_KEY"] = "shared by every role"
    gpulse.serve("web")
    first_worker, second_worker = gpulse.start("worker"), gpulse.start("worker")
    nvml = FakeNvml(tmp_path / "nvml")
    gpulse.start_agent(nvml)
    with signed_in_page(gpulse) as page:
        expect(page.locator("[data-gpu]")).to_contain_text("35°C")
        first_worker.send_signal(signal.SIGKILL)
        nvml.set_gpus([card(temperature=66)])
        expect(page.locator("[data-gpu]")).to_contain_text("66°C")

        second_worker.terminate()
        expect(page.get_by_role("alert")).to_contain_text("not evaluating the fleet")


def test_a_row_that_arrives_does_not_take_a_click_and_an_upgrade_reloads_the_page_once(gpulse):
    def frame(*names, static_url="/static/"):
        rows = "".join(f'<p><a href="/search?q={name}">{name}</a></p>' for name in names)
        now_ms = time.time() * 1000
        status = {"now_ms": now_ms, "evaluated_ms": now_ms, "pace_ms": 0, "problems": [], "static_url": static_url}
        return json.dumps({**status, "title": "Rows", "html": rows})

    def connect(socket):
        sockets.append(socket)
        socket.send(frame("older"))

    gpulse.serve("up", "--no-agent")
    sockets = []
    with signed_in_page(gpulse) as page:
        page.route_web_socket(re.compile("/ws/live"), connect)
        page.reload()
        page.get_by_role("link", name="older").hover()
        page.evaluate("performance.now = () => 1")  # however busy the machine is, the click takes no time
        page.mouse.down()
        sockets[-1].send(frame("newer", "older"))
        page.wait_for_timeout(200)
        page.mouse.up()
        expect(page).to_have_url("/search?q=older")

        page.goto("/")
        expect(page.get_by_role("link", name="older")).to_be_visible()
        with page.expect_event("load"):
            sockets[-1].send(frame("upgraded", static_url="/static/0123456789ab/"))
        expect(page.get_by_role("link", name="older")).to_be_visible()
        page.evaluate("performance.now = () => 1")
        sockets[-1].send(frame("upgraded", static_url="/static/0123456789ab/"))  # an old server answered the reload
        expect(page.get_by_role("link", name="upgraded")).to_be_visible()

        # Silence on the socket is not blamed on the server.
        page.evaluate("() => { const later = Date.now() + 15_000; Date.now = () => later; }")
        expect(page.get_by_role("alert")).to_contain_text("No update is arriving")
        page.context.set_offline(True)
        expect(page.get_by_role("alert")).to_contain_text("This device is offline")
