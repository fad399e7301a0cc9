"""With a real server: alerts link to where it listens, and a restore leaves nothing open at PagerDuty."""

import pytest

from gpulse.alerts.incidents.links import usable_link
from gpulse.cli.serve import reachable_url
from tests.support.scripted_server import ScriptedServer
from tests.support.services import free_port, wait_for

FLEET = """
defaults: {{interval: 1s}}
alerts: {{pending: 0s, group_wait: 0s}}
receivers: [{{name: pager, pagerduty: {{routing_key: key, url: "{url}"}}}}]
"""


def test_an_alert_links_to_the_server_and_is_resolved_when_a_restore_discards_its_incident(gpulse, cleanup):
    def events(action):
        return [request.body for request in pagerduty.requests if request.body["event_action"] == action]

    pagerduty = cleanup(ScriptedServer({"/": (202, "")}))
    gpulse.serve("up", "--no-agent")
    assert gpulse.call("backup", "gpulse.backup").returncode == 0  # which has neither the receiver nor the endpoint
    (gpulse.folder / "fleet.yaml").write_text(FLEET.format(url=pagerduty.url))
    assert gpulse.call("apply", "fleet.yaml").returncode == 0
    gpulse.request("POST", "/api/v1/endpoints", json={"name": "chat", "url": f"127.0.0.1:{free_port()}"})
    (trigger,) = wait_for(lambda: events("trigger"), "the trigger")
    assert trigger["links"][0]["href"] == f"{gpulse.url}/incidents/1"

    assert gpulse.call("restore", "--replace", "gpulse.backup").returncode == 0
    (resolve,) = wait_for(lambda: events("resolve"), "the resolve")
    assert resolve["dedup_key"] == trigger["dedup_key"]
    assert gpulse.items("receivers") == gpulse.items("incidents") == []


@pytest.mark.parametrize(
    ("url", "is_receiver_local", "is_given"),
    [
        ("http://127.0.0.1:8470/x", True, True),
        ("http://127.0.0.1:8470/x", False, False),
        ("http://10.0.0.5/x", False, True),
    ],
)
def test_a_link_to_loopback_goes_only_to_a_receiver_on_this_machine(url, is_receiver_local, is_given):
    assert (usable_link(url, is_receiver_local=is_receiver_local) == url) == is_given


def test_a_server_on_every_interface_links_to_this_machine_but_not_from_inside_a_container(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr("socket.gethostname", lambda: "monitor")
    assert reachable_url("10.0.0.5", 8470) == "http://10.0.0.5:8470"
    assert not any(host in reachable_url("0.0.0.0", 8470) for host in ("//0.0.0.0", "//127."))
    monkeypatch.setattr("socket.gethostname", lambda: "3f9c2a71b0de")
    assert reachable_url("0.0.0.0", 8470) is None
