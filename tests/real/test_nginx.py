"""gpulse behind a real nginx, with the shipped deploy/nginx.conf and a private CA."""

import shutil
import ssl
import subprocess

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.diagnosis.samples import FREE_MEMORY, SERVING, START
from tests.real.vllm_lab import LAB
from tests.support.browser import _OFFLINE
from tests.support.compose import ROOT
from tests.support.nvml import FakeNvml
from tests.support.private_ca import PrivateCa
from tests.support.services import free_port, port_is_open, require_program, running, wait_for

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]


def find_nginx():
    """Unpacked and not installed, since the package would start a server on every address."""
    unpacked = LAB / "nginx"
    if not shutil.which("nginx") and not (unpacked / "usr").exists():
        unpacked.mkdir(parents=True, exist_ok=True)
        require_program("apt-get", package="apt")
        subprocess.run("apt-get download -qq nginx && dpkg -x nginx_*.deb .", shell=True, cwd=unpacked, check=True)
    return shutil.which("nginx") or unpacked / "usr/sbin/nginx"


def nginx(folder, tls, port, plain_port, upstream):
    site = (ROOT / "deploy/nginx.conf").read_text()
    for old, new in {
        "listen 80;": f"listen 127.0.0.1:{plain_port};",
        "listen 443 ": f"listen 127.0.0.1:{port} ",
        "/etc/gpulse/tls": str(tls.key.parent),
        "http://127.0.0.1:8470": upstream,
    }.items():
        assert old in site
        site = site.replace(old, new)
    scratch = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    alone = "daemon off; master_process off; pid nginx.pid; events {}"
    (folder / "nginx.conf").write_text(f"{alone} http {{ access_log off; {scratch}\n{site} }}")
    return running([find_nginx(), "-e", "stderr", "-p", folder, "-c", "nginx.conf"])


def test_people_and_agents_work_through_it(gpulse, tmp_path, cleanup):
    tls, port, plain_port = PrivateCa(tmp_path / "ours"), free_port(), free_port()
    public, trust = f"https://127.0.0.1:{port}", ssl.create_default_context(cafile=tls.ca)
    gpulse.env |= {"GPULSE_PUBLIC_URL": public, "GPULSE_TRUSTED_PROXIES": "127.0.0.1"}
    gpulse.serve("up", "--no-agent")
    cleanup(nginx(tmp_path, tls, port, plain_port, gpulse.url))
    wait_for(lambda: port_is_open(port), "nginx to listen")
    moved = httpx.get(f"http://127.0.0.1:{plain_port}/nodes?a=1", trust_env=False)
    assert (moved.status_code, moved.headers["Location"]) == (308, "https://gpulse.example/nodes?a=1")

    agent = ["agent", "--server", public, "--token", gpulse.token("agent"), "--interval", 1, "--name"]
    nvml = FakeNvml(tmp_path / "nvml").env
    misled = gpulse.start(*agent, "misled", env=nvml | {"SSL_CERT_FILE": str(PrivateCa(tmp_path / "other").ca)})
    wait_for(lambda: "certificate" in gpulse.output, "the agent to refuse the certificate")
    misled.terminate()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=require_program("chromium", package="chromium"), args=_OFFLINE
        )
        page = browser.new_page(base_url=public, ignore_https_errors=True)
        expect.set_options(timeout=60_000)
        page.goto("/")
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password").fill(gpulse.password)
        page.get_by_role("button", name="Sign in").click()
        expect(page.locator("#connection")).to_have_text("Live")
        cookies = {cookie["name"]: cookie for cookie in page.context.cookies()}
        assert cookies["gpulse_session"]["secure"] and cookies["gpulse_csrf"]["secure"]

        gpulse.start(*agent, "gpu-behind-tls", env=nvml | {"SSL_CERT_FILE": str(tls.ca)})
        expect(page.locator("body")).to_contain_text("gpu-behind-tls")  # by the socket: nothing reloads the page

        (tmp_path / "crash.log").write_text(START + SERVING * (3 * 2**20 // len(SERVING)) + FREE_MEMORY)
        page.goto("/diagnose")
        page.get_by_label("Or choose a file").set_input_files(tmp_path / "crash.log")
        page.get_by_role("button", name="Find the cause").click()
        expect(page.get_by_role("heading", level=1)).to_contain_text("Only 20.1 of 23.6 GiB was free")
        browser.close()
    assert [node["name"] for node in gpulse.items("nodes")] == ["gpu-behind-tls"]

    session = {"Cookie": "; ".join(f"{name}={cookie['value']}" for name, cookie in cookies.items())}
    elsewhere = "https://elsewhere.example"
    with httpx.Client(base_url=public, verify=trust, trust_env=False, headers=session) as client:
        form = {"csrfmiddlewaretoken": cookies["gpulse_csrf"]["value"]}
        statuses = [
            client.post("/diagnose", data=form, headers={"Origin": at}).status_code for at in (elsewhere, public)
        ]
    assert [status == 403 for status in statuses] == [True, False]
    with pytest.raises(InvalidStatus):
        connect(f"wss://127.0.0.1:{port}/ws/live", ssl=trust, origin=elsewhere, additional_headers=session, proxy=None)
