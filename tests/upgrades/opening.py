"""`python -m tests.upgrades.opening DIRECTORY sqlite|dump|backup OUTPUT` does what a user does after an upgrade.

In a process of its own, with the clock where that release left it, it opens or restores the data, reads all of it,
signs in, and takes the reports of that release's agent. It writes what it found as JSON.
"""

import gzip
import json
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from django.utils import timezone

from gpulse import environment
from gpulse.agent.delivery.credentials import NodeCredentials
from gpulse.agent.delivery.spool import Spool
from gpulse.cli.backup import restore
from gpulse.protocol.envelope import REPORT_PATH, Envelope
from gpulse.server.startup import open_database
from tests.upgrades.releases import NODE, PASSWORD, Release


def main(directory, source, output):
    release = Release(Path(directory))
    clock = SimpleNamespace(now=release.made_at)
    with mock.patch.object(timezone, "now", lambda: clock.now):
        if source == "backup":
            restore(release.backup)
        else:
            _put_database_in_place(release, source)
            open_database()
        from tests.upgrades import reading

        found = {"rows": reading.rows(), "migrated": reading.migrations_applied_at(clock.now)}
        found |= reading.answers(release.recorded["token"], release.recorded["asked"])
        found |= _sign_in(release)
        found |= _go_on(release, clock)
    Path(output).write_text(json.dumps(found))


def _put_database_in_place(release, source):
    if source == "dump":
        command = ["pg_restore", "--no-owner", "--exit-on-error", "--dbname", environment.database_url(), release.dump]
        subprocess.run(command, check=True)
    else:
        environment.data_dir().mkdir()
        (environment.data_dir() / "gpulse.sqlite3").write_bytes(gzip.decompress(release.database.read_bytes()))


def _sign_in(release):
    from django.conf import settings
    from django.contrib.auth.models import User
    from django.test import Client

    browser = Client()
    browser.cookies[settings.SESSION_COOKIE_NAME] = release.recorded["session"]
    return {
        "signed_in_as": browser.get("/api/v1/me").json().get("name"),
        "password_works": User.objects.get(username="on-call").check_password(PASSWORD),
    }


def _go_on(release, clock):
    """The node's newest report after each way in, and then the history with all of them, packed."""
    from django.test import Client

    from fleet.ingest.queue import unwrap
    from fleet.ingest.reports import ingest
    from fleet.models import Node, Transport
    from gpulse.alerts.tasks import evaluate_fleet
    from gpulse.core.timeseries import store

    newest = []

    def note(refusal):
        assert not refusal, refusal
        newest.append(Node.objects.get(name=NODE).report.model_dump(mode="json"))

    def post(body):
        answer = Client().post(REPORT_PATH, body, content_type="application/json")
        note(answer.status_code != 200 and answer.content)

    clock.now += timedelta(seconds=10)
    post(release.envelope.read_bytes())
    clock.now += timedelta(seconds=40)  # the rest have waited
    note(ingest([unwrap(release.message.read_bytes())], Transport.CELERY, timezone.now(), queued_seconds=float("inf")))
    state = shutil.copytree(release.agent_state, environment.data_dir() / "agent")
    key, spool = NodeCredentials(state / "credentials.json", NODE).enrolment.key, Spool(state / "spool")
    while oldest := spool.oldest():
        post(Envelope.seal(NODE, key, oldest[1], timezone.now().timestamp()).model_dump_json())
        spool.remove(oldest[0])
    evaluate_fleet()
    store.pack(timezone.now() + timedelta(minutes=20))
    viewer = Client(headers={"Authorization": f"Bearer {release.recorded['token']}"})
    return {
        "newest_reports": newest,
        "later_history": viewer.get(f"/api/v1/history/nodes/{NODE}?range=20m&metric=utilization_percent").json(),
    }


if __name__ == "__main__":
    main(*sys.argv[1:])
