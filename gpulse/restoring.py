"""A whole restore: the rows, the secret key, and what each app must let go of. Django is set up first."""

from dataclasses import dataclass
from pathlib import Path

from django.conf import settings
from django.db import connection
from django.utils import timezone

from alerts.after_restore import settle
from capacity.models import ACTIVE, Run, RunState
from core import audit, vitals
from core.backup import load
from core.backup.archive import Header
from core.errors import InputError
from core.models import Heartbeat
from core.secrets import opens, re_encrypt, stored_key_check


@dataclass
class Restored:
    rows: int = 0
    closed_incidents: int = 0


def restore_file(path: Path, header: Header, old_key: str | None, *, replace: bool) -> Restored:
    restored = Restored()

    def finish() -> None:
        if old_key is not None:
            re_encrypt(old_key)
        restored.closed_incidents = settle(header.taken_at, timezone.now())
        reason = "It was under way in a backup that was restored. It will not start again by itself."
        Run.objects.filter(state__in=ACTIVE).update(state=RunState.LOST, reason=reason, ended_at=header.taken_at)
        audit.record_command("restore", f"{path.name}, the backup of {header.taken_at:%Y-%m-%d %H:%M:%S} UTC")

    if (check := stored_key_check()) and not opens(settings.SECRET_KEY, check) and _is_served():
        raise InputError("a server with another secret key is using this database; set GPULSE_SECRET_KEY as it has it")
    restored.rows = load.restore(path, header, replace=replace, finish=finish)
    return restored


def _is_served() -> bool:
    if Heartbeat._meta.db_table not in connection.introspection.table_names():
        return False
    return Heartbeat.objects.filter(at__gte=timezone.now() - vitals.LONGEST_PAUSE).exists()
