"""The open incidents, as lists show them. When a thousand are open, most are the same from one second to the next."""

from django.db import DEFAULT_DB_ALIAS

from gpulse.alerts.models import Incident
from gpulse.dashboard.incident_groups import LIST_COLUMNS, SEVERITY_RANKS

_COLUMNS = [field.attname for field in Incident._meta.concrete_fields if field.attname in LIST_COLUMNS]

_last_read: dict[int, tuple[object, Incident]] = {}


def read_open_incidents() -> list[Incident]:
    """Those that are still happening first, by severity. They are shared between threads, so change none."""
    global _last_read
    earlier, found = _last_read, {}
    for row in Incident.objects.filter(resolved_at=None).values_list(*_COLUMNS):
        known = earlier.get(row[0])
        found[row[0]] = known if known and known[0] == row else (row, Incident.from_db(DEFAULT_DB_ALIAS, _COLUMNS, row))
    _last_read = found
    return sorted(
        (incident for _, incident in found.values()),
        key=lambda one: (not one.is_ongoing, -SEVERITY_RANKS[one.severity]),
    )
