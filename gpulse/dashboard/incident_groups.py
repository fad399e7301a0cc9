"""Lists incidents as causes: one that an open incident inhibits goes under it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from django.core.paginator import Page, Paginator
from django.db import DEFAULT_DB_ALIAS
from django.db.models import QuerySet

from gpulse.alerts.models import Incident, Severity

# The columns of an incident that a list of them shows.
LIST_COLUMNS = (
    *("id", "rule", "cause", "severity", "endpoint", "node", "gpu", "labels", "summary", "fix", "parent_id"),
    *("opened_at", "resolved_at", "acknowledged_at", "acknowledged_by", "silenced_until", "is_flapping"),
    *("began_at", "resumed_at", "ended_at", "unaffected", "closed_as", "happened_at"),
)
list_values = attrgetter(*LIST_COLUMNS)
SEVERITY_RANKS = {severity.value: severity.rank for severity in Severity}
_PAGE_SIZE = 50
_MAX_CHILDREN = 10


@dataclass(frozen=True)
class IncidentGroup:
    incident: Incident
    children: list[Incident] = field(default_factory=list)

    @property
    def first_children(self) -> list[Incident]:
        return self.children[:_MAX_CHILDREN]

    @property
    def as_shown(self) -> object:
        return [list_values(one) for one in (self.incident, *self.first_children)], len(self.children)

    @property
    def is_minor(self) -> bool:
        return self.severity == "info"

    @property
    def is_over(self) -> bool:
        """Whether its impact has ended, and that of all that it inhibits."""
        return not any(one.is_ongoing for one in (self.incident, *self.children))

    @property
    def severity(self) -> str:
        """The worst among it and those that it inhibits."""
        if not self.children:
            return self.incident.severity
        return max([one.severity for one in (self.incident, *self.children)], key=SEVERITY_RANKS.__getitem__)


def group_incidents(incidents: Iterable[Incident]) -> list[IncidentGroup]:
    """One whose parent is not among them stands alone."""
    listed = {incident.id: incident for incident in incidents}
    roots = {pk: _root(incident, listed) if incident.parent_id else pk for pk, incident in listed.items()}
    folds = {pk: IncidentGroup(incident) for pk, incident in listed.items() if roots[pk] == pk}
    for pk, incident in listed.items():
        if pk not in folds:
            folds[roots[pk]].children.append(incident)
    return list(folds.values())


def paginate_groups(incidents: QuerySet[Incident], number: str | None) -> tuple["Page[Incident]", list[IncidentGroup]]:
    parents = incidents.filter(resolved_at=None).values("pk")
    page = Paginator(incidents.exclude(parent__in=parents), _PAGE_SIZE).get_page(number)
    shown = {incident.pk for incident in page}
    return page, [
        one for one in group_incidents([*page, *incidents.filter(parent__in=parents)]) if one.incident.pk in shown
    ]


def _root(incident: Incident, listed: dict[int, Incident]) -> int:
    chain = [incident]
    while (parent := listed.get(chain[-1].parent_id or 0)) and parent.resolved_at is None:
        if parent in chain:
            return incident.pk
        chain.append(parent)
    return chain[-1].pk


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
