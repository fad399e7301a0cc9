import sys

import pytest
from playwright.sync_api import expect

from gpulse.cli.main import main
from tests.support.browser import signed_in_page
from tests.support.services import free_port


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--for", "30m"], "--all"),
        (["--for", "30m", "--endpoint", "", "--rule", "gpu-lost"], "--endpoint is empty"),
        (["--for", "30m", "--label", "team="], "NAME=VALUE"),
        (["--for", "30m", "--all", "--node", "gpu-1"], "--all"),
        (["--for", "soon", "--all"], "--for must be a duration"),
        (["--all"], "--for"),
        (["--end", "1", "--all"], "--end takes only"),
        (["--end", ""], "--end"),
    ],
)
def test_bad_usage_exits_2_with_one_line(monkeypatch, capsys, arguments, cause):
    monkeypatch.setattr(sys, "argv", ["gpulse", "silence", *arguments])
    with pytest.raises(SystemExit) as stopped:
        main()
    printed = capsys.readouterr()
    assert (stopped.value.code, printed.out, printed.err.count("\n")) == (2, "", 1)
    assert cause in printed.err


def test_a_scripts_silence_shows_on_the_live_page_without_costing_a_half_typed_note(gpulse):
    endpoint = f"{{name: chat, url: 'http://127.0.0.1:{free_port()}', interval: 1s}}"
    gpulse.serve("up", "--no-agent", fleet=f"alerts: {{pending: 0s}}\nendpoints: [{endpoint}]")
    remote = {"GPULSE_TOKEN": gpulse._token}
    with signed_in_page(gpulse) as page:
        page.goto(f"/incidents/{gpulse.wait_for_item('incidents', endpoint='chat')['id']}")
        page.get_by_label("Note").fill("half a thou")
        made = gpulse.call("silence", "--for", "30m", "--endpoint", "chat", "--comment", "deploy")
        assert (made.stdout, made.stderr) == ("1\n", "")
        expect(page.get_by_role("button", name="End silence")).to_be_visible()
        assert gpulse.call("silence", "--end", 1, "--server", gpulse.url, env=remote).returncode == 0
        expect(page.get_by_text("It is no longer silenced")).to_be_visible()
        page.keyboard.type("ght")
        page.get_by_role("button", name="Acknowledge").click()
        expect(page.get_by_role("button", name="Unacknowledge")).to_be_visible()
        expect(page.get_by_label("Note")).to_have_value("half a thought")
        page.get_by_role("button", name="Add note").click()
        expect(page.locator(".timeline .note")).to_contain_text("admin: half a thought")
        expect(page.get_by_label("Note")).to_have_value("")
    made = gpulse.call("silence", "--for", "1h", "--node", "gpu-9", "--server", gpulse.url, env=remote)
    assert (made.stdout, made.stderr) == ("2\n", "gpulse: warning: No node is called gpu-9.\n")
