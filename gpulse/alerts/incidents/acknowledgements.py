"""What a person does to an incident: acknowledge it, withdraw the acknowledgement, and add notes."""

from datetime import datetime
from typing import Annotated

from django.db import transaction
from pydantic import AfterValidator

from gpulse.alerts.models import Incident, TimelineEntry
from gpulse.common.errors import InputError
from gpulse.core.stored_settings import StrictModel

MAX_NOTE_LENGTH = 4000
_ACKNOWLEDGEMENT = ["acknowledged_at", "acknowledged_by"]


def _valid_note(text: str) -> str:
    text = "\n".join(text.splitlines())
    if not 0 < len(text) <= MAX_NOTE_LENGTH:
        raise ValueError(f"must be 1 to {MAX_NOTE_LENGTH} characters")
    return text.replace("\0", "\ufffd")  # PostgreSQL cannot store NUL


class IncidentNote(StrictModel):
    text: Annotated[str, AfterValidator(_valid_note)]


@transaction.atomic
def acknowledge(incident: Incident, actor: str, now: datetime) -> None:
    """Acknowledge an open incident. If someone already has, their acknowledgement stays."""
    _lock_while_open(incident)
    if incident.acknowledged_at is None:
        incident.acknowledged_at, incident.acknowledged_by = now, actor
        incident.save(update_fields=_ACKNOWLEDGEMENT)
        incident.record("acknowledged", "Acknowledged.", now, actor)


@transaction.atomic
def take_back(incident: Incident, actor: str, now: datetime) -> None:
    _lock_while_open(incident)
    if incident.acknowledged_at is not None:
        incident.acknowledged_at, incident.acknowledged_by = None, ""
        incident.save(update_fields=_ACKNOWLEDGEMENT)
        incident.record("unacknowledged", "Took the acknowledgement back.", now, actor)


def add_note(incident: Incident, note: IncidentNote, actor: str, now: datetime) -> TimelineEntry:
    return incident.record("note", note.text, now, actor)


def _lock_while_open(incident: Incident) -> None:
    incident.refresh_from_db(
        fields=["resolved_at", *_ACKNOWLEDGEMENT], from_queryset=Incident.objects.select_for_update()
    )
    if incident.resolved_at:
        raise InputError("this incident has already resolved")
