import json
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from django.utils import timezone

from endpoints.models import Endpoint
from fleet.ingest.cloned_nodes import cloned_node_names
from fleet.models import Engine, Event
from gpulse.core.models import Heartbeat

BEFORE = [("fleet", "0006_standard_names"), ("endpoints", "0005_standard_names")]


@pytest.fixture
def old_model(transactional_db):
    yield MigrationExecutor(connection).migrate(BEFORE).apps.get_model
    call_command("migrate", verbosity=0, skip_checks=True)


def test_clones_load_tests_and_exits_are_carried_over_to_their_columns(old_model):
    now = timezone.now()
    node = old_model("fleet.Node").objects.create(name="gpu-1", enrolled_at=now)
    old_model("fleet.Node").objects.create(name="gpu-2", enrolled_at=now)
    endpoint = old_model("endpoints.Endpoint").objects.create(name="chat", settings={})
    for name in (f"twin:{node.pk}", "twin:999", f"load-test:{endpoint.pk}", "load-test:999", "evaluation"):
        Heartbeat.objects.create(name=name, since=now - timedelta(hours=1), at=now)
    events = [{"kind": "xid", "id": "xid-1", "at": now.timestamp(), "xid": 79}]
    for launch_id in ("launch-1", "launch-10"):
        engine = {"id": launch_id, "pid": 7, "started_at": now.timestamp()}
        events.append({"kind": "engine-exit", "id": f"exit-{launch_id}", "at": now.timestamp(), "engine": engine})
        old_model("fleet.Engine").objects.create(node=node, launch_id=launch_id, started_at=now)
    for event in events:
        columns = {"event_id": event["id"], "kind": event["kind"], "details_json": json.dumps(event)}
        old_model("fleet.Event").objects.create(node=node, at=now, **columns)

    call_command("migrate", verbosity=0, skip_checks=True)

    assert (cloned_node_names(now), cloned_node_names(now + timedelta(minutes=6))) == (["gpu-1"], [])
    assert Endpoint.objects.get().load_tested_at == now
    assert list(Heartbeat.objects.values_list("name", flat=True)) == ["evaluation"]
    exits = {engine.launch_id: engine.exit.id for engine in Engine.objects.all()}
    assert exits == {"launch-1": "exit-launch-1", "launch-10": "exit-launch-10"}
    assert Event.objects.get(kind="xid").launch_id == ""
