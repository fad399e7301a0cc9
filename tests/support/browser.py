"""Real Chromium, signed in."""

import contextlib
from urllib.parse import urlsplit

from axe_playwright_python.base import AXE_SCRIPT
from playwright.sync_api import expect, sync_playwright

from tests.support.services import require_program

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_AXE_TAGS = ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa", "best-practice"]
_RUN_AXE = """async (options) => (await axe.run(options)).violations.map(
    ({ id, nodes }) => `${id} x${nodes.length}: ${nodes[0].html.slice(0, 200)} ${nodes[0].failureSummary}`)"""


def launch_chromium(playwright):
    program = require_program("chromium", "chromium-browser", "google-chrome", package="chromium")
    return playwright.chromium.launch(executable_path=program, args=_OFFLINE)


@contextlib.contextmanager
def signed_in_page(gpulse, strict=False, **options):
    """Fails the test if a script on any page throws; if strict, on any console error or request to another origin."""
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = launch_chromium(playwright)
        page, errors = browser.new_page(base_url=gpulse.url, **options), []
        page.on("pageerror", errors.append)
        if strict:
            _watch_strictly(page, gpulse.url, errors)
        page.goto("/")
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password").fill(gpulse.password)
        page.get_by_role("button", name="Sign in").click()
        expect(page.locator("#connection")).to_have_text("Live")
        yield page
        browser.close()
    assert errors == []


def _watch_strictly(page, url, errors):
    def check_origin(request):
        address = urlsplit(request.url)
        if address.scheme not in ("data", "blob") and address.netloc != urlsplit(url).netloc:
            errors.append(f"{page.url} asked for {request.url}")

    page.add_init_script("addEventListener('securitypolicyviolation', (e) => console.error(e.violatedDirective))")
    page.on("console", lambda message: message.type == "error" and errors.append(f"{page.url}: {message.text}"))
    page.on("request", check_origin)
    page.on("websocket", check_origin)


def accessibility_faults(page):
    """What axe-core finds by WCAG 2.2 A and AA and its own best practices, in the present theme and then the other."""
    page.evaluate(AXE_SCRIPT)
    faults = []
    for options in ({"runOnly": _AXE_TAGS}, {"runOnly": ["color-contrast", "link-in-text-block"]}):
        found = page.evaluate(_RUN_AXE, options | {"resultTypes": ["violations"], "preload": False})
        theme = page.locator("html").get_attribute("data-theme")
        faults += [f"{urlsplit(page.url).path}, {theme}: {fault}" for fault in found]
        page.locator("#theme").dispatch_event("click")
    return faults
