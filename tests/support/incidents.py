"""Incidents written straight to the database, for tests of what people do with them."""

import itertools

from django.utils import timezone

from gpulse.alerts.models import Incident

_subjects = itertools.count()


def incident(summary="chat is down", **fields):
    now = timezone.now()
    defaults = {"rule": "endpoint-down", "cause": "refused", "severity": "critical", "fix": "Start it."}
    times = {"began_at": now, "opened_at": now}
    return Incident.objects.create(subject=str(next(_subjects)), summary=summary, **defaults | times | fields)
