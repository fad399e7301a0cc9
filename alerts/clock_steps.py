"""Moves the stored times when the server's clock has stepped, so that no due time or age notices the step.

Every DateTimeField of the fleet, endpoints and alerts apps moves, so a new one needs no entry here. History, the audit
log, benchmark results, tokens and sessions keep the dates that they were given.
"""

import logging
from datetime import datetime

from django.apps import apps
from django.db import transaction
from django.db.models import F, QuerySet

from alerts.models import Incident, Recollection
from core import vitals
from core.clock_steps import ClockStep, has_jumped, note_jump, step_for
from core.durations import describe_duration
from core.models import Heartbeat, SignInAttempt
from core.stamps import Stamped, StampedQuerySet
from endpoints.models import Endpoint, Replica, Spell
from fleet.models import Node

logger = logging.getLogger(__name__)

_APPS = ("fleet", "endpoints", "alerts")


def follow_clock(now: datetime) -> None:
    """Call this before a pass reads anything. Only evaluation may, since two machines' clocks would undo each other."""
    evaluated_at = vitals.last_beat(vitals.EVALUATION)
    if evaluated_at is None or not has_jumped(evaluated_at, now):
        return
    with transaction.atomic():
        if step := step_for(evaluated_at, now):
            _move_stored_times(step)
        note_jump(evaluated_at, now, step)
    if step:
        direction = "back" if now < evaluated_at else "forward again"
        logger.warning(
            "The clock went %s by %s. Stored times were moved with it", direction, describe_duration(abs(step.offset))
        )


def _move_stored_times(step: ClockStep) -> None:
    # Nodes first, in ingest's order. A batch of reports is then stored wholly before the move or wholly after it.
    list(Node.objects.select_for_update().order_by("pk").values_list("pk"))
    step.rows_with(Node.objects.all(), "last_seen").update(clock_error=F("clock_error") - step.offset)
    step.move_json(Endpoint.objects.all(), "platform_json")
    step.move_json(Replica.objects.all(), "observation_json")
    step.move_json(Recollection.objects.all(), "value_json")
    step.move_json(Incident.objects.filter(resolved_at=None), "told")
    step.move_milliseconds(Spell.objects.all(), "start_ms", "end_ms")
    models = [model for label in _APPS for model in apps.get_app_config(label).get_models()]
    for model in (*models, Heartbeat, SignInAttempt):
        # Not the default manager, which may leave rows out.
        step.move_columns(StampedQuerySet(model) if issubclass(model, Stamped) else QuerySet(model))
