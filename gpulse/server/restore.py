"""Restores a backup, re-encrypts its credentials, and closes its stale incidents and benchmark runs.

Django must be set up before this module is imported.
"""

from dataclasses import dataclass
from pathlib import Path

from django.conf import settings
from django.db import connection
from django.utils import timezone

from endpoints.service import encrypt_stored_queries
from gpulse.alerts.incidents.links import load_served_url, store_served_url
from gpulse.alerts.notifications.after_restore import HeldAlert, held_alerts, settle_after_restore
from gpulse.capacity.models import ACTIVE_STATES, Run, RunState
from gpulse.common.errors import InputError
from gpulse.core import heartbeats
from gpulse.core.audit import log
from gpulse.core.backup import load
from gpulse.core.backup.archive import BackupHeader
from gpulse.core.models import Heartbeat, Setting
from gpulse.core.secrets import can_decrypt, re_encrypt, stored_key_check


@dataclass
class RestoreResult:
    rows: int = 0
    closed_incidents: int = 0


def restore_file(path: Path, header: BackupHeader, old_key: str | None, *, replace: bool) -> RestoreResult:
    restored = RestoreResult()
    held: list[HeldAlert] = []
    own_url = ""

    def before() -> None:
        nonlocal own_url
        held.extend(held_alerts())
        if Setting._meta.db_table in connection.introspection.table_names():
            own_url = load_served_url()

    def finish() -> None:
        if old_key is not None:
            re_encrypt(old_key)
            encrypt_stored_queries()
        if own_url:  # the backup may hold another machine's URL
            store_served_url(own_url)
        restored.closed_incidents = settle_after_restore(header.taken_at, timezone.now(), held)
        reason = "It was under way in a backup that was restored. It will not start again by itself."
        Run.objects.filter(state__in=ACTIVE_STATES).update(state=RunState.LOST, reason=reason, ended_at=header.taken_at)
        log.record_command("restore", f"{path.name}, the backup of {header.taken_at:%Y-%m-%d %H:%M:%S} UTC")

    if (check := stored_key_check()) and not can_decrypt(settings.SECRET_KEY, check) and _is_server_running():
        raise InputError("a server with another secret key is using this database; set GPULSE_SECRET_KEY to that key")
    restored.rows = load.restore(path, header, replace=replace, before=before, finish=finish)
    return restored


def _is_server_running() -> bool:
    """Return whether a gpulse process has recently written a heartbeat to this database."""
    if Heartbeat._meta.db_table not in connection.introspection.table_names():
        return False
    return any(heartbeats.is_recent(heartbeat.at, timezone.now()) for heartbeat in heartbeats.read_all().values())
