"""Ties incidents to the endpoint or node that they are about, whose name may change or be used again."""

from django.db.models import Q

from endpoints.models import Endpoint
from fleet.models import Node
from gpulse.alerts.models import Incident


def about(endpoint: str | None = None, node: str | None = None) -> Q:
    """Return a filter for the incidents of the endpoint or node that now has this name.

    If none has the name now, the filter selects the incidents that were recorded under it.
    """
    wanted = Q()
    for field, model, name in (("endpoint", Endpoint, endpoint), ("node", Node, node)):
        if name is not None:
            pk = model.objects.filter(name=name).values_list("pk", flat=True).first()
            wanted &= about_row(field, pk, name) if pk else Q(**{field: name})
    return wanted


def about_row(field: str, pk: int, name: str) -> Q:
    """Return a filter for the incidents of an existing endpoint or node. `field` is "endpoint" or "node"."""
    return Q(**{f"{field}_pk": pk}) | Q(**{f"{field}_pk": None, field: name})


def follow_rename(instance: Endpoint, created: bool, **_: object) -> None:
    """Give a renamed endpoint's resolved incidents its new name. Evaluation does that for the open ones."""
    if not created:
        resolved = Incident.objects.filter(endpoint_pk=instance.pk, resolved_at__isnull=False)
        resolved.exclude(endpoint=instance.name).update(endpoint=instance.name)
