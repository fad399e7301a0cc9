"""The audit log: who changed what, when and from where."""

import getpass
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

from django.conf import settings
from django.db import DatabaseError
from django.db.models import F, Q, QuerySet
from django.utils import timezone
from pydantic import BaseModel, Field

from gpulse.common.errors import InputError
from gpulse.common.names import TextLine
from gpulse.core.audit import changes as audit_changes
from gpulse.core.auth.principals import Via
from gpulse.core.clock_steps import retention_now
from gpulse.core.models import AuditEntry, AuditOutcome
from gpulse.core.timeseries.query import UtcDatetime

_REPEATS_WITHIN = timedelta(minutes=10)
_MAX_DETAIL_LENGTH = 2000
_MAX_CHANGE_LENGTH = 50_000  # room for the longest launch settings, before and after


@dataclass(frozen=True)
class Actor:
    name: str
    via: Via
    address: str


class AuditFilter(BaseModel):
    actor: TextLine = Field("", description="The whole name of a user or token")
    text: TextLine = Field("", description="Part of the action, detail, changes or address")
    outcome: AuditOutcome | None = None
    start: UtcDatetime | None = None
    end: UtcDatetime | None = None

    def entries(self) -> QuerySet[AuditEntry]:
        given = {"actor__iexact": self.actor, "outcome": self.outcome, "at__gte": self.start, "at__lt": self.end}
        rows = AuditEntry.objects.filter(**{name: value for name, value in given.items() if value})
        if text := self.text:
            columns = ("action", "detail", "changes", "address")
            rows = rows.filter(Q(*((f"{column}__icontains", text) for column in columns), _connector=Q.OR))
        return rows


def record(
    actor: Actor, action: str, detail: str = "", outcome: AuditOutcome = AuditOutcome.DONE, changes: Sequence[str] = ()
) -> None:
    """Write an entry. A refusal or failure that repeats a recent entry only raises that entry's count."""
    now = timezone.now()
    entry = {
        "actor": _sanitize(actor.name, 160),
        "via": actor.via,
        "address": _sanitize(actor.address, 64),
        "action": _sanitize(action, 400),
        "detail": _sanitize(detail, _MAX_DETAIL_LENGTH),
        "outcome": outcome,
        "changes": "\n".join(_sanitize(change, _MAX_CHANGE_LENGTH) for change in changes),
    }
    # Repeats are common: an agent that waits for approval retries every few seconds.
    repeated = AuditEntry.objects.filter(at__gt=now - _REPEATS_WITHIN, **entry)
    if outcome == AuditOutcome.DONE or not repeated.update(times=F("times") + 1):
        AuditEntry.objects.create(at=now, **entry)


def shell_user() -> str:
    try:
        return getpass.getuser()[:128]
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"


def record_command(command: str, detail: str = "") -> None:
    record(_shell_actor(), f"gpulse {command}", detail)


@contextmanager
def command(name: str, detail: str = "", *, only_if_changed: bool = False) -> Iterator[audit_changes.AuditRecording]:
    """Record a command's outcome, and what it changed inside this block."""
    with audit_changes.recording() as entry:
        entry.detail = detail
        try:
            yield entry
        except Exception as error:
            outcome = AuditOutcome.REFUSED if isinstance(error, InputError) else AuditOutcome.FAILED
            with suppress(DatabaseError):  # the command's own error is the one to report
                record(_shell_actor(), f"gpulse {name}", entry.detail, outcome, entry.changes())
            raise
    if (changes := entry.changes()) or not only_if_changed:
        record(_shell_actor(), f"gpulse {name}", entry.detail, changes=changes)


def _shell_actor() -> Actor:
    return Actor(shell_user(), Via.COMMAND, socket.gethostname())


def expire_audit_log() -> None:
    AuditEntry.objects.filter(at__lt=retention_now() - settings.AUDIT_RETENTION).delete()


def _sanitize(text: str, max_length: int) -> str:
    """Replace unprintable characters, and truncate the text."""
    if not (shown := text[:max_length]).isprintable():
        shown = "".join(character if character.isprintable() else "?" for character in shown)
    return shown if len(text) <= max_length else shown[:-1] + "…"
