from datetime import timedelta

import pytest
import redis
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from fleet.enrolment import revoke_key
from fleet.ingest.availability import QUEUE_UNAVAILABLE
from fleet.ingest.reports import heartbeat_name
from fleet.models import Node, Transport
from gpulse import environment
from gpulse.alerts.models import Receiver
from gpulse.core import heartbeats
from gpulse.core.secrets import check_secret_key
from gpulse.protocol.envelope import KEY_CHECK, REPORT_PATH, Envelope
from gpulse.server.doctor import broker, connectivity, progress, storage
from gpulse.server.doctor.checks import check_server
from tests.support.doctor import troubles, unused_address
from tests.support.scripted_server import ScriptedServer
from tests.support.services import redis_server


def test_the_key_check_tells_good_from_bad_and_stores_nothing(rig, client):
    node = rig.node()

    def ask(name, key):
        with CaptureQueriesContext(connection) as queries:
            answer = client.post(REPORT_PATH, Envelope.seal(name, key, KEY_CHECK).model_dump_json(), "application/json")
        assert all(query["sql"].startswith("SELECT") for query in queries)
        return answer.status_code

    assert [ask("gpu-1", node.key), ask("gpu-1", "wrong"), ask("gpu-2", node.key)] == [200, 401, 401]
    revoke_key(node.row, rig.now)
    assert ask("gpu-1", node.key) == 401


def test_another_secret_key_is_a_problem_and_is_not_printed(db, monkeypatch):
    check_secret_key()
    monkeypatch.setenv("GPULSE_SECRET_KEY", "hunter2")
    found = troubles(storage.check_database())
    assert list(found) == ["problem secret key"]
    assert "forget-secrets" in found["problem secret key"] and "hunter2" not in str(found)


def test_a_schema_that_is_older_or_newer_is_a_problem(db):
    applied = MigrationRecorder.Migration.objects
    applied.filter(app="core", name="0002_access").delete()
    assert "gpulse backup" in troubles(storage.check_database())["problem migrations"]
    applied.create(app="core", name="9999_future")
    assert "a newer gpulse" in troubles(storage.check_database())["problem migrations"]


def test_without_a_database_it_makes_none_and_checks_nothing_that_needs_one(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(storage, "missing_database", lambda: tmp_path / "data/gpulse.sqlite3")
    monkeypatch.setattr("gpulse.server.doctor.checks.load_django", lambda: None)
    settings.DATA_DIR, settings.PUBLIC_URL = tmp_path / "data", ""
    found = troubles(check_server())
    assert list(found) == ["warning data directory", "problem database", "warning public URL"]
    assert "gpulse up" in found["problem database"] and not settings.DATA_DIR.exists()


def test_a_bad_setting_is_named_without_its_value(monkeypatch):
    monkeypatch.setenv("GPULSE_REDIS_URL", "reddis://:hunter2@localhost")
    monkeypatch.setattr("gpulse.server.doctor.checks.load_django", environment.redis_url)
    found = troubles(check_server())["problem settings"]
    assert "GPULSE_REDIS_URL" in found and "hunter2" not in found


@pytest.mark.parametrize(
    ("moving", "stopped", "fix"),
    [
        ([heartbeat_name(Transport.CELERY), heartbeats.EVALUATION], "problem web", "gpulse web"),
        ([heartbeat_name(Transport.HTTP)], "problem workers", "gpulse worker"),
        ([heartbeat_name(Transport.HTTP), heartbeat_name(Transport.CELERY)], "problem beat", "gpulse beat"),
        ([heartbeat_name(Transport.HTTP), QUEUE_UNAVAILABLE], "problem workers", "Check that Redis runs"),
    ],
)
def test_the_part_that_has_stopped_is_named(db, settings, moving, stopped, fix):
    settings.REDIS_URL, now = "redis://localhost", timezone.now()
    heartbeats.beat(heartbeats.EVALUATION, now - timedelta(minutes=5))
    for name in moving:
        heartbeats.beat(name, now)
    assert fix in troubles(progress.check_heartbeats(now))[stopped]


def test_nobody_to_page_a_failing_receiver_and_a_failing_exporter_are_named(db):
    now = timezone.now()
    assert "nobody is paged" in troubles(progress.check_receivers(now))["warning receivers"]
    Receiver.objects.create(name="ops", kind="webhook", last_error="it answered 404")
    Node.objects.create(name="gpu-1", enrolled_at=now, exporter_url="http://gpu-1:9400", scrape_detail="refused")
    found = troubles([*progress.check_receivers(now), *progress.check_exporters()])
    assert "it answered 404" in found["problem receiver ops"] and "dcgm-exporter" in found["problem exporter gpu-1"]


def test_endpoints_are_tried_with_their_keys_and_asked_for_no_tokens(rig, cleanup):
    server = cleanup(ScriptedServer(dict.fromkeys(["/health", "/v1/models"], (401, "hunter2 is wrong"))))
    rig.endpoint("locked", server.url, api_key="hunter2")
    rig.endpoint("gone", f"http://{cleanup(unused_address())}")
    found = troubles(connectivity.check_endpoints())
    assert "api_key" in found["problem endpoint locked"] and "firewall" in found["problem endpoint gone"]
    assert "hunter2" not in str(found)
    assert {(request.method, request.headers["Authorization"]) for request in server.requests} == {
        ("GET", "Bearer hunter2")
    }


def test_a_redis_that_could_lose_reports_or_lets_agents_do_more_is_named(cleanup):
    url = cleanup(redis_server())
    client, agent_url = cleanup(redis.Redis.from_url(url)), url.replace("//", "//agent:hunter2@")
    client.execute_command("ACL", "SETUSER", "agent", "on", ">hunter2", "%W~gpulse.reports", "+lpush", "+ping")
    found = troubles(broker.check_redis(url, agent_url))
    assert list(found) == ["warning Redis eviction", "warning Redis persistence"]

    wrong = agent_url.replace("hunter2", "hunter22")
    found = troubles([*broker.check_redis(url, wrong), *broker.check_redis(wrong, None)])
    assert "user and password" in found["problem agent user"] and "user and password" in found["problem Redis"]
    assert "hunter2" not in str(found)

    client.config_set("maxmemory-policy", "allkeys-lru")
    client.execute_command("ACL", "SETUSER", "agent", "+del")
    found = troubles(broker.check_redis(url, agent_url))
    assert "noeviction" in found["problem Redis eviction"] and "not write-only" in found["problem agent user"]
    assert client.dbsize() == 0
