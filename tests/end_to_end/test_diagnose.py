import json
import subprocess

from playwright.sync_api import expect

from tests.diagnosis.samples import FREE_MEMORY, SERVING, START
from tests.support.browser import signed_in_page


def test_the_command_needs_no_server_and_its_exit_status_says_what_it_found(gpulse, tmp_path):
    (tmp_path / "crash.log").write_text(FREE_MEMORY)
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    crash = gpulse.call("diagnose", "crash.log", "--as", "runpod")
    assert (crash.returncode, "startup-free-memory" in crash.stdout, "GPU_MEMORY_UTILIZATION=0.82" in crash.stdout) == (
        1,
        True,
        True,
    )

    piped = subprocess.run([*gpulse.command, "diagnose", "-", "--json"], input=START.encode(), capture_output=True)
    assert (piped.returncode, json.loads(piped.stdout)["findings"]) == (0, [])
    for name, cause in (("binary", "binary data"), ("missing", "no such file"), (".", "is a directory")):
        refused = gpulse.call("diagnose", name)
        assert (refused.returncode, refused.stderr.count("\n"), cause in refused.stderr) == (2, 1, True)
    assert not (tmp_path / "data").exists()


def test_a_paste_longer_than_any_form_field_is_diagnosed_in_the_browser(gpulse):
    gpulse.serve("up", "--no-agent")
    with signed_in_page(gpulse) as page:
        page.get_by_role("link", name="Diagnose", exact=True).click()
        log = START + SERVING * 9000 + FREE_MEMORY
        page.get_by_label("Paste it").evaluate("(box, log) => { box.hidden = true; box.value = log }", log)
        page.get_by_role("button", name="Find the cause").click()
        expect(page.get_by_role("heading", level=1)).to_contain_text("Only 20.1 of 23.6 GiB was free")
