"""What the receivers hear when gpulse itself stops evaluating. `tests/faults` has this with real processes."""

import contextlib
import sqlite3
from datetime import timedelta

import pytest
from django.db import OperationalError, connection
from django.utils import timezone

from gpulse.alerts.receivers.service import save_receiver
from gpulse.alerts.receivers.spec import ReceiverSpec
from gpulse.alerts.silences import SilenceSpec, add_silence
from gpulse.alerts.tasks import evaluate_fleet
from gpulse.alerts.watchdog.monitor import INTERVAL_SECONDS, Watchdog
from gpulse.core.db import outages
from gpulse.core.runtime import background
from tests.support.receivers import Mailbox
from tests.support.scripted_server import ScriptedServer
from tests.support.services import redis_server

PAGED = [("evaluation-stopped", "open")]
PAGED_AND_RESOLVED = [*PAGED, ("evaluation-stopped", "resolved")]


def refuse(*_):
    raise OperationalError("connection refused")


class Servers:
    """Server processes on a moved clock. Each has a data directory, which is its machine."""

    def __init__(self, settings, directory, hook):
        self.now, self.hook = timezone.now(), hook
        self._settings, self._directory = settings, directory
        self.processes, self.cut_off = {}, set()
        self.is_evaluating = self.is_database_up = True

    def start(self, name="up", machine="one"):
        self._settings.DATA_DIR = self._directory / machine
        self.processes[name] = Watchdog()

    def run(self, seconds):
        for _ in range(0, seconds, INTERVAL_SECONDS):
            self.now += timedelta(seconds=INTERVAL_SECONDS)
            if self.is_evaluating and self.is_database_up:
                evaluate_fleet()
            for name, watchdog in self.processes.items():
                is_away = not self.is_database_up or name in self.cut_off
                with connection.execute_wrapper(refuse) if is_away else contextlib.nullcontext():
                    watchdog.reader.read_last_known()
                    watchdog.step(self.now, INTERVAL_SECONDS)

    def lose_the_database(self, seconds):
        self.is_database_up = False
        self.run(seconds)
        self.is_database_up = True

    def bodies(self, path):
        return [request.body for request in self.hook.requests if request.path == path]

    @property
    def pages(self):
        return [incident for body in self.bodies("/hook-secret") for incident in body["incidents"]]

    def heard(self):
        return [(page["rule"], page["state"]) for page in self.pages]


@pytest.fixture
def servers(transactional_db, settings, tmp_path, cleanup, monkeypatch):
    hook = cleanup(ScriptedServer(dict.fromkeys(["/hook-secret", "/pd", "/api/v2/alerts", "/slack", "/ping"], "")))
    servers = Servers(settings, tmp_path, hook)
    monkeypatch.setattr("django.utils.timezone.now", lambda: servers.now)
    save_receiver(ReceiverSpec(name="ops", webhook=f"{hook.url}/hook-secret", labels={"team": "search"}))
    servers.start()
    servers.run(15)
    return servers


@pytest.fixture
def two_machines(servers, settings, cleanup):
    settings.REDIS_URL = cleanup(redis_server())
    servers.processes.clear()
    servers.start("web", "one")
    servers.start("worker", "two")
    servers.run(15)
    return servers


def test_a_lost_database_is_told_once_and_its_return_once(servers, as_role):
    servers.lose_the_database(70)
    assert servers.heard() == PAGED
    servers.lose_the_database(230)
    servers.run(60)
    assert servers.heard() == PAGED_AND_RESOLVED
    fired, resolved = servers.pages
    assert fired["summary"] == "gpulse cannot evaluate the fleet: its database does not respond"
    assert (fired["severity"], fired["key"]) == ("critical", resolved["key"])
    assert resolved["resolution"].startswith("gpulse is evaluating the fleet again, after 5 min")

    viewer = as_role("viewer")
    (gap,) = viewer.get("/api/v1/incidents").json()["items"]
    assert (gap["key"], gap["state"], gap["cause"]) == (fired["key"], "resolved", "database-away")
    assert "Told ops" in viewer.get(f"/incidents/{gap['id']}").text


def test_blips_and_clock_steps_page_nobody(servers):
    for hours in (-1, 2):
        servers.lose_the_database(40)
        servers.now += timedelta(hours=hours)
        servers.run(20)
    assert servers.heard() == []


def test_evaluation_that_hangs_with_the_database_up_is_told_each_time(servers):
    for _ in range(2):
        servers.is_evaluating = False
        servers.run(70)
        servers.is_evaluating = True
        servers.run(20)
    assert servers.heard() == PAGED_AND_RESOLVED * 2
    assert "its rules are not running" in servers.pages[0]["summary"]


def test_a_disk_that_takes_heartbeats_but_no_reports_is_an_outage(servers, monkeypatch):
    def store_a_report():
        cause = sqlite3.OperationalError("database or disk is full")
        cause.sqlite_errorcode = sqlite3.SQLITE_FULL
        raise OperationalError from cause

    with monkeypatch.context() as patch:
        patch.setattr(outages, "_disk_full_at", float("-inf"))
        for _ in range(7):
            with pytest.raises(OperationalError):
                background.reconnecting(store_a_report)
            servers.run(10)
    servers.run(20)
    assert servers.heard() == PAGED_AND_RESOLVED
    assert servers.pages[0]["cause"] == "disk-full"


def test_every_kind_of_receiver_is_told_and_the_stateful_ones_are_resolved(servers, cleanup):
    url, mailbox = servers.hook.url, cleanup(Mailbox())
    mail = {"host": "127.0.0.1", "port": mailbox.port, "security": "none", "sender": "a@b.test", "to": ["c@d.test"]}
    servers.hook.routes["/apprise"] = ""
    for kind, target in {
        "pagerduty": {"routing_key": "key", "url": f"{url}/pd"},
        "alertmanager": url,
        "slack": f"{url}/slack",
        "apprise": f"json://127.0.0.1:{servers.hook.port}/apprise",
        "email": mail,
        "heartbeat": f"{url}/ping",
    }.items():
        save_receiver(ReceiverSpec.model_validate({"name": kind, kind: target}))
    servers.run(5)
    servers.lose_the_database(200)
    servers.run(60)

    trigger, resolve = servers.bodies("/pd")
    assert (trigger["event_action"], resolve["event_action"]) == ("trigger", "resolve")
    assert trigger["dedup_key"] == resolve["dedup_key"]
    *firing, (ended,) = servers.bodies("/api/v2/alerts")
    assert len(firing) == 3  # it is sent again every minute, or it would lapse
    assert all(alert["labels"] == ended["labels"] and alert["endsAt"] > ended["endsAt"] for (alert,) in firing)
    assert [len(servers.bodies(path)) for path in ("/slack", "/apprise", "/ping")] == [2, 2, 0]
    assert len(mailbox.mails) == 2


@pytest.mark.parametrize("seconds_before_restart", [10, 100])
def test_a_restart_while_the_database_is_away_neither_loses_nor_repeats_the_page(servers, seconds_before_restart):
    servers.lose_the_database(seconds_before_restart)
    servers.start()
    servers.lose_the_database(100)
    servers.start()
    servers.run(30)
    assert servers.heard() == PAGED_AND_RESOLVED


def test_a_receiver_that_fails_is_tried_again_with_the_same_key(servers):
    servers.hook.routes["/hook-secret"] = (503, "")
    servers.lose_the_database(80)
    failed = len(servers.pages)
    servers.hook.routes["/hook-secret"] = ""
    servers.lose_the_database(120)
    assert len(servers.pages) == failed + 1 > 1
    assert len({page["notification_key"] for page in servers.pages}) == 1


@pytest.mark.parametrize("matcher", [{"all": True}, {"rule": "evaluation-stopped"}])
def test_a_silence_holds_the_page_until_it_ends(servers, matcher):
    add_silence(SilenceSpec(**matcher, duration="3m"), "ada", servers.now)
    servers.run(5)
    servers.lose_the_database(150)
    assert servers.heard() == []
    servers.lose_the_database(40)
    assert servers.heard() == PAGED


def test_no_secret_is_kept_in_the_clear(servers, tmp_path):
    servers.lose_the_database(70)
    kept = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert kept.strip() and b"hook-secret" not in kept


def test_machines_send_one_page_between_them_and_a_new_one_resolves_it(two_machines):
    two_machines.lose_the_database(100)
    two_machines.processes.clear()
    two_machines.start("worker", "three")
    two_machines.lose_the_database(100)
    two_machines.run(30)
    assert two_machines.heard() == PAGED_AND_RESOLVED


def test_a_machine_that_alone_is_cut_off_from_the_database_pages_nobody(two_machines):
    two_machines.cut_off.add("web")
    two_machines.run(120)
    assert two_machines.heard() == []
