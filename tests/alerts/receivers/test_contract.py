"""What every kind of receiver must do."""

import asyncio
import json
import logging
import re

import pytest

from gpulse.alerts.receivers import KINDS
from gpulse.alerts.receivers.base import DeliveryFailed
from gpulse.alerts.receivers.spec import ReceiverSpec
from gpulse.clients import http
from tests.support.receivers import Mailbox, notice, send
from tests.support.scripted_server import HANG, ScriptedServer
from tests.support.services import free_port

PATHS = ("/hunter2", "/hunter2/api/v2/alerts")
WITH_INCIDENTS = sorted(set(KINDS) - {"heartbeat"})
FOR_PEOPLE = sorted(set(WITH_INCIDENTS) - {"webhook"})
HOSTILE = "<!channel> <@U1> @everyone [x](http://evil.test/a) https://evil.test www.evil.test 192.0.2.1/x <at>b</at>"


def target_at(kind, host, port):
    url = f"http://{host}:{port}/hunter2"
    mail = {"host": host, "port": port, "sender": "gpulse@a.test", "to": "ops@a.test", "password": "hunter2"}
    settings = {
        "pagerduty": {"url": url, "routing_key": "hunter2"},
        "apprise": url.replace("http", "json"),
        "email": mail | {"security": "none"},
    }
    return ReceiverSpec(name="ops", **{kind: settings.get(kind, url)}).target


class Peer:
    def __init__(self, kind, cleanup):
        self.server = cleanup(Mailbox() if kind == "email" else ScriptedServer(dict.fromkeys(PATHS, "")))
        self.target = target_at(kind, "127.0.0.1", self.server.port)

    def fail(self):
        self.server.answers, self.server.routes = {"DATA": "451 hunter2"}, dict.fromkeys(PATHS, (500, "hunter2"))

    @property
    def heard(self):
        if isinstance(self.server, Mailbox):
            return [f"{mail['Subject']}\n{mail.get_content()}".replace("\r", "") for _, mail in self.server.mails]
        return [json.dumps(request.body, ensure_ascii=False) for request in self.server.requests]


@pytest.fixture
def peer(kind, cleanup):
    return Peer(kind, cleanup)


@pytest.mark.parametrize("kind", KINDS)
def test_it_returns_only_on_acceptance_and_keeps_its_secrets_out_of_errors_and_logs(kind, peer, caplog):
    caplog.set_level(logging.INFO)
    send(peer.target, notice())
    assert len(peer.heard) == 1
    peer.fail()
    for target in (peer.target, target_at(kind, "127.0.0.1", free_port())):
        with pytest.raises(DeliveryFailed) as raised:
            send(target, notice())
        assert not raised.value.is_refusal
        assert "hunter2" not in f"{raised.value} {target!r}"
    # pytest also listens to loggers that pass nothing on.
    assert "hunter2" not in str(
        [record.getMessage() for record in caplog.records if not record.name.startswith("apprise")]
    )
    assert kind != "apprise" or not logging.getLogger("apprise").propagate


@pytest.mark.parametrize("kind", KINDS)
def test_it_calls_no_address_that_is_off_limits(kind, peer, monkeypatch):
    """The test's own server plays the forbidden address, so that a broken guard would reach nothing else."""

    async def resolve(host, port):
        return ["127.0.0.1"]

    monkeypatch.setattr(http, "resolve", resolve)
    for module in ("gpulse.clients.http", "gpulse.alerts.receivers.transport"):
        monkeypatch.setattr(f"{module}.is_blocked_address", lambda address: address == "127.0.0.1")
    with pytest.raises(DeliveryFailed, match="link-local or cloud metadata"):
        send(target_at(kind, "localhost", peer.server.port), notice())
    assert peer.heard == []


@pytest.mark.parametrize("kind", KINDS)
def test_it_can_be_given_up_on_while_it_hangs(kind):
    with ScriptedServer(dict.fromkeys(PATHS, HANG)) as silent, pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(target_at(kind, "127.0.0.1", silent.port).send([notice()]), 0.1))


def cause_for(kind):
    return "The GPU fell off the PCIe bus" if kind in ("slack", "email", "apprise") else "fell-off-bus"


@pytest.mark.parametrize("kind", WITH_INCIDENTS)
def test_a_message_has_the_cause_the_fix_what_it_took_down_and_a_link(kind, peer):
    send(peer.target, notice())
    for part in ("A card is gone", cause_for(kind), "Reseat the card", "chat-pool", "https://gpulse.test/incidents/7"):
        assert part in peer.heard[0]


@pytest.mark.parametrize("kind", FOR_PEOPLE)
def test_text_from_logs_and_names_can_neither_mention_nor_link(kind, peer):
    node = "gpu-1" if kind == "alertmanager" else HOSTILE  # there it is a label, which routes match exactly
    send(
        peer.target,
        notice(summary=HOSTILE, node=node, fix=HOSTILE, evidence=[HOSTILE], took_down=[HOSTILE], url=None),
    )
    assert "everyone" in peer.heard[0]
    assert re.findall(r"<[!@a]|@\w|\]\(|://|evil\.test|192\.0\.2\.1", peer.heard[0]) == []


@pytest.mark.parametrize("kind", FOR_PEOPLE)
def test_huge_text_is_cut_and_the_link_is_kept(kind, peer):
    huge = "<é&" * 50_000
    send(peer.target, notice(summary=huge, fix=huge, evidence=[huge] * 3, took_down=[huge]))
    limit = {"slack": 4100, "apprise": 3700, "pagerduty": 30_000, "alertmanager": 10_000, "email": 61_000}[kind]
    assert len(peer.heard[0].encode()) <= limit
    assert all(part in peer.heard[0] for part in (cause_for(kind), "https://gpulse.test/incidents/7"))


@pytest.mark.parametrize("kind", ["slack", "email", "apprise"])
def test_a_burst_is_one_message_that_leads_with_the_worst_and_counts_the_rest(kind, peer):
    burst = [notice("resolved"), *(notice(severity="warning") for _ in range(38)), notice(summary="The worst")]
    send(peer.target, *burst)
    (text,) = peer.heard
    more, still_open = map(int, re.search(r"And (\d+) more: (\d+) open, 1 resolved", text).groups())
    assert (text.count("Cause:") + more, still_open) == (40, more - 1)
    assert text.index("The worst") < text.index("[WARNING]")
