"""Backup, restore, doctor and pause as whole processes, beside running servers."""

import json
import stat
import subprocess
import sys

import pytest
import redis

from tests.support.installation import Installation
from tests.support.nvml import FakeNvml
from tests.support.services import postgres_server, wait_for

pytestmark = pytest.mark.real

START = """
import sys
from gpulse.server.startup import open_database
open_database()
from tests.support import backups, rig
"""
FILL = f"{START}print(backups.fill(rig.Rig()).key)"
ROWS = f"""{START}
import json
def spell(value):
    return bytes(value).hex() if isinstance(value, bytes | memoryview) else str(value)
print(json.dumps(backups.every_row(), default=spell, sort_keys=True))
"""
AFTERWARDS = f"""{START}
from django.utils import timezone
from gpulse.protocol.report import Driver, Report
from gpulse.protocol.envelope import Envelope
from endpoints.models import Endpoint
from fleet.ingest.reports import ingest
from fleet.models import Node
now = timezone.now()
report = Report(node="gpu-1", run_id="r", sequence=0, taken_at=now.timestamp(), interval_seconds=1, driver=Driver())
print(ingest([Envelope.seal("gpu-1", sys.argv[1], report.model_dump_json())], "http", now))
print(Endpoint.objects.get().credentials.api_key, Node.objects.create(name="new", enrolled_at=now).pk)
"""


def python(gpulse, code, *arguments, env=None):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=gpulse.env | (env or {}), stdout=subprocess.PIPE, text=True, check=True).stdout


def succeed(gpulse, *arguments, env=None):
    result = gpulse.call(*arguments, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    print(result.stdout)
    return result.stdout


def test_sqlite_moves_to_postgresql_row_for_row_and_to_another_key(gpulse, cleanup, tmp_path):
    key = python(gpulse, FILL).strip()
    succeed(gpulse, "backup", "a", "--no-key")
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o600
    postgres = {"GPULSE_DATABASE_URL": cleanup(postgres_server())}
    succeed(gpulse, "restore", "a", env=postgres)
    assert json.loads(python(gpulse, ROWS, env=postgres)) == json.loads(python(gpulse, ROWS))

    succeed(gpulse, "backup", "b", env=postgres)
    elsewhere = postgres | {"GPULSE_SECRET_KEY": "another key"}
    assert "--key-lost" in gpulse.call("restore", "a", "--replace", env=elsewhere).stderr
    assert "--replace" in gpulse.call("restore", "b", env=elsewhere).stderr
    succeed(gpulse, "restore", "b", "--replace", env=elsewhere)
    assert python(gpulse, AFTERWARDS, key, env=elsewhere).split() == ["[]", "sk-stored", "3"]


@pytest.mark.parametrize("is_distributed", [False, True])
def test_a_running_system_is_examined_paused_backed_up_and_restored(tmp_path, cleanup, is_distributed):
    nvml = FakeNvml(tmp_path / "nvml")
    gpulse = cleanup(Installation(tmp_path, [sys.executable, "-P", "-m", "gpulse"]))
    gpulse.env |= nvml.env | {"GPULSE_PUBLIC_URL": gpulse.url}
    if is_distributed:
        gpulse.use_redis_and_postgres()
    gpulse.serve("up", "--no-agent")
    gpulse.start_agent(nvml)
    gpulse.wait_for_item("nodes", driver_status="ok")

    wait_for(lambda: gpulse.call("doctor").returncode == 0, "every role to have started", 90)
    answer = json.loads(succeed(gpulse, "doctor", "--json"))
    well = {check["check"] for check in answer["checks"] if check["status"] == "ok"}
    assert {"database", "secret key", "evaluation", "driver", "server", "node key", "clock", "broker"} <= well
    if is_distributed:
        assert {"workers", "beat", "agent user"} <= well
        with redis.Redis.from_url(gpulse.env["GPULSE_REDIS_URL"]) as client:
            client.config_set("maxmemory-policy", "allkeys-lru")
            client.execute_command("ACL", "SETUSER", "agent", "+del")
        result = gpulse.call("doctor")
        print(result.stdout)
        assert result.returncode == 1
        assert "allkeys-lru" in result.stdout
        assert "not write-only" in result.stdout
        assert "secret@" not in result.stdout

    succeed(gpulse, "agent", "pause", "--for", "5m")
    gpulse.wait_for_item("gpus", status="paused")
    nvml.set_driver(version="595.10")
    assert "595.10" in succeed(gpulse, "agent", "resume")
    gpulse.wait_for_item("nodes", driver_version="595.10", paused_until=None)

    succeed(gpulse, "backup", "file")
    gpulse.request("DELETE", "/api/v1/nodes/gpu-1").raise_for_status()
    refused = gpulse.call("restore", "file", "--replace", env={"GPULSE_SECRET_KEY": "not the server's"})
    assert (refused.returncode, "another secret key" in refused.stderr) == (2, True)
    succeed(gpulse, "restore", "file", "--replace")
    seen = gpulse.wait_for_item("nodes", name="gpu-1")["last_seen"]
    wait_for(lambda: gpulse.items("nodes")[0]["last_seen"] > seen, "a report after the restore")
    # The agent also sees any other engine on this machine come and go.
    assert [
        incident for incident in gpulse.items("incidents") if incident["rule"].startswith(("node", "gpu", "agent"))
    ] == []
    assert "Traceback" not in gpulse.output
