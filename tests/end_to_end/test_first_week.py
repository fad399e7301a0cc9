"""An operator's first week in Chromium: the demo, and then a fleet of their own.

Any console error, breach of the content security policy or request to another origin fails it.
"""

import json
import re
import time

import pytest
from playwright.sync_api import expect

from gpulse.simulator.__main__ import ReportUploader
from gpulse.simulator.engine import SimulatedVllm
from gpulse.simulator.node import H100, SimulatedNode
from tests.diagnosis.memory.models import LLAMA
from tests.support.browser import accessibility_faults, signed_in_page
from tests.support.installation import Installation
from tests.support.scripted_server import ScriptedServer
from tests.support.services import free_port, wait_for

PHONE, DESK = {"width": 390, "height": 800}, {"width": 1280, "height": 720}
FLEET = """
defaults: {interval: 1s, probe_interval: 1s}
alerts: {pending: 0s, group_wait: 0s}
receivers: [{name: ops, webhook: "${HOOK}"}]
endpoints: [{name: chat, url: "${CHAT}", labels: {team: search}}]
"""


@pytest.mark.timeout(420)
def test_an_operators_first_week(gpulse, tmp_path, cleanup):
    with Installation(tmp_path, gpulse.command) as demo:
        start_the_demo(demo)
        with signed_in_page(demo, strict=True, timezone_id="Asia/Kolkata") as page:
            look_around(page)
            audit_memory(page)
            triage(demo, page)
            explain_the_stuck_queue_and_the_crash_loops(page)
            zoom_in_on_a_crash(page)
            ask_whether_a_span_was_slow(page)
            answer_a_capacity_question(demo, page)
            baseline_latency(demo, page)
            watch_an_engine_that_was_found(page)
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["demo"]

    gpulse.serve("up", "--no-agent")
    hook, engine = cleanup(ScriptedServer({"/hook": "ok"})), SimulatedVllm().start()
    with signed_in_page(gpulse, strict=True) as page:
        enrol_forty_nodes(gpulse, page)
        register_endpoints_from_git(gpulse, page, HOOK=f"{hook.url}/hook", CHAT=engine.url)
        get_paged(page, hook, engine)
    assert "Traceback" not in gpulse.output


def follow(page, *names):
    for name in names:
        page.get_by_role("link", name=name, exact=True).first.click()


def expect_text(page, *texts):
    for text in texts:
        expect(page.get_by_role("main")).to_contain_text(text)


def check_accessibility(page):
    assert accessibility_faults(page) == []


def start_the_demo(demo):
    """It touches nothing real: not the database, the broker or a receiver."""
    nowhere = f"127.0.0.1:{free_port()}"
    demo.env |= {"GPULSE_DATABASE_URL": f"postgresql://x@{nowhere}/x", "GPULSE_REDIS_URL": f"redis://{nowhere}"}
    demo.serve("up", "--demo")
    demo.wait_for_item("ledgers", endpoint="long-context", kv_tokens_from_shape=193760)
    assert all(node["simulated"] for node in demo.items("nodes"))
    receiver = {"name": "ops", "webhook": f"http://{nowhere}/hook"}
    assert demo.request("POST", "/api/v1/receivers", json=receiver).status_code == 400


def look_around(page):
    expect(page.get_by_text("every node, GPU and endpoint here is simulated")).to_be_visible()
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to content")).to_be_in_viewport()
    page.keyboard.press("Enter")
    expect(page.get_by_role("main")).to_be_focused()
    page.keyboard.press("/")
    expect(page.locator("input:focus")).to_have_attribute("type", "search")

    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.get_by_role("button", name="Dark theme").click()
    follow(page, "Take the tour")
    expect(page.locator("html")).to_have_attribute("data-theme", "light")


def audit_memory(page):
    follow(page, "The memory breakdown")
    expect_text(page, "is the first GPU's alone", "limits the KV cache")
    expect(page.get_by_text("--language-model-only")).to_be_visible()

    follow(page, "Memory", "Restart check")
    expect(page.get_by_role("article").filter(has_text="will-not-start")).to_contain_text("jupyter-lab")
    follow(page, "Fit")
    page.get_by_label("Model").fill(json.dumps(LLAMA))
    page.get_by_label("Or a node").select_option("sim-l40s")
    page.get_by_role("button", name="Predict").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("It fits")
    check_accessibility(page)


def triage(demo, page):
    for rule in ("memory-mismatch", "oom-restart", "stuck-queue", "crash-loop"):
        demo.wait_for_item("incidents", timeout=90, rule=rule)
    assert demo.wait_for_item("incidents", cause="reserved-memory")["figures"]["safe_utilization"] == 0.78
    rules = {incident["rule"] for incident in demo.items("incidents") if not incident["parent_id"]}
    rules -= {"latency", "saturation", "slo-burn"}  # search is overloaded from the second minute
    rules -= {"slow-replica", "regression"}  # which need some minutes of traffic
    rules.discard("node-silent")  # which is true of a simulator that a busy machine has starved
    assert rules == {"crash-loop", "memory-mismatch", "oom-restart", "orphaned-engine", "stuck-queue"}
    follow(page, "Fleet")
    check_accessibility(page)

    page.set_viewport_size(PHONE)
    page.goto("/incidents")
    page.get_by_role("link", name="The driver reserves 12% of sim-vgpu").click()
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == "--gpu-memory-utilization 0.78"
    page.get_by_role("button", name="Acknowledge").click()
    expect_text(page, "admin acknowledged it")
    expect(page.locator(".scatterlayer .trace").first).to_be_attached()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    check_accessibility(page)
    page.set_viewport_size(DESK)


def explain_the_stuck_queue_and_the_crash_loops(page):
    for stop, *texts in (
        ("The stuck queue", "burst is stuck", "It has cost $"),
        ("The RTX 5090", "sm_120", "CUDA 12.8"),
        ("The crash loop", "Less GPU memory was free at start-up", "infinity_emb", "cliArgs"),
        ("The early warning", "would not start again", "jupyter-lab"),
        ("The failing replica", "translate", "What to do"),
    ):
        follow(page, "Take the tour", stop)
        expect_text(page, *texts)


def zoom_in_on_a_crash(page):
    page.goto("/nodes/sim-a10g")
    expect(page.locator(".chart-bar")).to_contain_text("incident opened")
    expect(page.locator(".nsewdrag")).to_have_count(page.locator("figure[data-metric]").count())
    area = page.locator(".nsewdrag").first
    area.hover()
    expect(page.locator(".cursor:visible")).to_have_count(page.locator("figure[data-metric]").count() - 1)

    def spans():
        expect(page.locator(".plot[aria-busy]")).to_have_count(0)
        return set(page.locator(".plot").evaluate_all("(plots) => plots.map((plot) => plot.layout.xaxis.range.join())"))

    box = area.bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + 0.9 * box["width"], box["y"] + box["height"] / 2, steps=3)
    with page.expect_response(re.compile(r"/history/nodes/sim-a10g\?.*start=.*end=")) as finer:
        page.mouse.up()
    assert 0 < time.time() - finer.value.json()["end_ms"] / 1000 < 900, "the time zone moved the span"
    expect(page.locator(".chart-bar")).to_contain_text("Zoomed to")
    (span,) = spans()
    page.reload()
    expect(page.locator(".chart-bar")).to_contain_text("Zoomed to")
    assert spans() == {span}
    check_accessibility(page)
    page.get_by_role("button", name="Reset").press("Enter")
    expect(page).to_have_url("/nodes/sim-a10g")


def ask_whether_a_span_was_slow(page):
    page.goto("/endpoints/chat")
    expect(page.locator('[data-latency="ttft"] .current')).to_contain_text("p99")
    expect(page.get_by_text("Speculative tokens accepted")).to_be_hidden()
    explanation = page.get_by_role("region", name="Explanation")
    page.get_by_role("button", name="Explain").press("Enter")
    expect(explanation).to_be_focused()
    expect(page).to_have_url(re.compile(r"\?start=.*&end="))
    page.reload()
    expect(explanation.locator(".verdict")).not_to_be_empty()
    check_accessibility(page)
    page.get_by_role("button", name="Reset").click()
    expect(explanation).to_be_hidden()


def answer_a_capacity_question(demo, page):
    demo.wait_for_item("audit", timeout=180, action="POST /api/v1/imported-history/tutor")  # the last to be imported
    assert demo.wait_for_item("slos", endpoint="chat", objective="ttft", is_met=True)["events"] > 10**7
    states = [endpoint["state"] for endpoint in demo.items("endpoints")]
    assert states.count("serving") >= 0.8 * len(states)
    outlooks = {outlook["endpoint"]: outlook["run_out"]["status"] for outlook in demo.items("demand")}
    told = [outlooks[name] for name in ("search", "chat", "code", "old-chat", "vision")]
    assert told == ["already", "expected", "not-within-horizon", "idle", "too-little-history"]
    follow(page, "Capacity", "Forecast", "chat")
    expect_text(page, "It runs out around")
    expect(page.locator("#backtest")).to_contain_text("Week before")
    page.goto("/what-if?node=sim-h100-1")
    expect(page.get_by_role("row", name="chat ✕ overloaded 1 of 2 2 none", exact=True).first).to_be_visible()
    check_accessibility(page)
    for address in ("/placement", "/cost", "/benchmarks"):
        assert demo.request("GET", address).status_code == 200


def baseline_latency(demo, page):
    demo.wait_for_item("benchmarks", label="baseline", state="finished", completed=100)
    follow(page, "Take the tour")
    expect(page.get_by_role("link", name="The benchmark run")).to_be_visible()
    follow(page, "Start your own")
    page.get_by_label("Requests", exact=True).fill("5")
    page.get_by_label("Output tokens").fill("8")
    page.get_by_role("button", name="Start").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("finished")
    expect_text(page, "TTFT", "gpulse bench")


def watch_an_engine_that_was_found(page):
    follow(page, "Fleet")
    page.get_by_role("button", name="Watch it").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(re.compile("draft-3b.*serving"))
    expect(page.locator("#memory")).to_contain_text("sim-h100-2 GPU 6")


def enrol_forty_nodes(gpulse, page):
    follow(page, "Add node")
    page.get_by_role("button", name="Create a token").click()
    command = page.locator(".snippet code").last.inner_text()
    check_accessibility(page)
    assert gpulse.url in command
    nodes = [SimulatedNode(f"gpu-{number:02}", H100, 8, interval_seconds=600) for number in range(40)]
    uplink = ReportUploader(gpulse.url, re.search(r"(?:--token|GPULSE_TOKEN)[ =](\S+)", command)[1], nodes)
    for node in nodes:
        uplink.send(node, 0, time.time())
    follow(page, "Fleet")
    expect_text(page, "40 nodes", "320 GPUs")


def register_endpoints_from_git(gpulse, page, **variables):
    """Meanwhile the page changes above a link that has the focus."""
    link = page.locator('main a[href="/nodes/gpu-07"]').first
    link.focus()
    (gpulse.folder / "fleet.yaml").write_text(FLEET)
    applied = gpulse.call("apply", "fleet.yaml", env=variables)
    assert applied.returncode == 0, applied.stderr
    expect(page.get_by_role("row", name="chat")).to_contain_text("serving")
    expect(link).to_be_focused()


def get_paged(page, hook, engine):
    follow(page, "Alerts", "Receivers")
    page.get_by_role("button", name="Send a test").click()
    wait_for(lambda: hook.requests, "the test to arrive", 30)
    engine.stop()

    def rules():
        return {incident["rule"] for request in hook.requests for incident in request.body["incidents"]}

    wait_for(lambda: "endpoint-down" in rules(), "the webhook to hear that chat is down", 60)
