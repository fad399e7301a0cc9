"""Writes a release's fixtures from the story."""

import contextlib
import dataclasses
import gzip
import json
import sqlite3
import subprocess
from datetime import timedelta
from unittest import mock

import redis
from django.conf import settings
from django.utils import timezone

from gpulse import environment
from gpulse.agent.delivery.celery_transport import CeleryTransport
from gpulse.agent.delivery.credentials import NodeCredentials
from gpulse.agent.delivery.spool import Spool
from gpulse.agent.engines import tracker
from gpulse.agent.engines.launch import LaunchProcess, TrackedLaunch
from gpulse.agent.find_running_agent import AgentSetup, setup_file
from gpulse.agent.nvml.gpu_inventory import GpuInventory
from gpulse.agent.nvml.reader import NvmlReading
from gpulse.agent.state import SavedRecord
from gpulse.cli.backup import backup
from gpulse.protocol.envelope import REPORT_QUEUE, Enrolment, Envelope
from gpulse.protocol.report_size import report_json
from tests.support.rig import Rig
from tests.support.services import redis_server
from tests.upgrades import reading
from tests.upgrades.releases import NODE
from tests.upgrades.story import Story


def write(release):
    rig = Rig()
    rig.now = rig.now.replace(minute=0, second=0, microsecond=0) + timedelta(hours=1)
    with mock.patch.object(timezone, "now", lambda: rig.now), mock.patch("probes.record.boot_id", lambda: "server"):
        story = Story(rig)
        story.tell()
        asked = reading.questions()
        reading.answers(story.token, asked)  # which notes the token's use, so that the next reading changes nothing
        answers = reading.answers(story.token, asked)
        assert answers["pages"] == asked["pages"], answers["pages"]
        session = story.browser.cookies[settings.SESSION_COOKIE_NAME].value
        recorded = {"at": rig.now.isoformat(), "token": story.token, "session": session, "asked": asked}
        _write_packed(release.record, json.dumps(recorded | answers | {"rows": reading.rows()}, indent=0).encode())
        if url := environment.database_url():
            subprocess.run(["pg_dump", "--format=custom", "--no-owner", "--file", release.dump, url], check=True)
        else:
            backup(release.backup)
            _write_database(release)
    _write_reports(release, story)
    _write_agent_state(release.agent_state, story)


def _write_packed(path, content):
    path.write_bytes(gzip.compress(content, mtime=0))


def _write_database(release):
    copy = settings.DATA_DIR / "copy.sqlite3"
    with contextlib.closing(sqlite3.connect(settings.DATABASES["default"]["NAME"])) as database:
        database.execute("VACUUM INTO ?", [str(copy)])
    _write_packed(release.database, copy.read_bytes())


def _write_reports(release, story):
    def sealed():
        report = story.next_report()
        return Envelope.seal(NODE, story.node.key, report_json(report), report.taken_at)

    release.envelope.write_text(sealed().model_dump_json() + "\n")
    with redis_server() as url, redis.Redis.from_url(url) as client:
        with contextlib.closing(CeleryTransport(url)) as celery:
            celery.send(sealed())
        message = json.loads(client.rpop(REPORT_QUEUE))
    message["headers"]["origin"] = f"gen1@{NODE}"  # Celery names this machine there
    release.message.write_text(json.dumps(message) + "\n")


def _write_agent_state(folder, story):
    """By the agent's own writers. A running agent would put this machine's name, addresses and processes there."""
    folder.mkdir()
    credentials = NodeCredentials(folder / "credentials.json", NODE)
    credentials.accept(Enrolment(key=story.node.key))
    setup_file(folder).save(AgentSetup(name=NODE, server="https://gpulse.invalid", log_globs=["/var/log/vllm*.log"]))
    spool = Spool(folder / "spool")
    for report in (story.next_report(), story.next_report()):
        spool.add(report_json(report))
    gpus = {gpu.index: dataclasses.asdict(gpu) for gpu in report.gpus}
    GpuInventory(NODE, folder / "gpus.json").identify(NvmlReading({"status": "ok"}, len(gpus), gpus), report.taken_at)
    engine, members = report.engines[0], {101: LaunchProcess(start_ticks=7, inner_pid=1)}
    launch = TrackedLaunch(engine=engine, anchor_pid=engine.pid, anchor_ticks=5, members=members, was_ready=True)
    saved = tracker._SavedLaunches(boot_id=report.host.boot_id, at=report.taken_at, launches=[launch], survivors={})
    SavedRecord(folder / "engines.json", tracker._SavedLaunches).save(saved)
