"""The API route for the health of every endpoint, node and GPU."""

from typing import Literal

from django.http import HttpRequest
from django.utils import timezone
from ninja import Query, Router
from pydantic import BaseModel

from gpulse.core.api.pagination import Page, Pagination
from gpulse.dashboard.health import EndpointHealth, HealthLevel, NodeHealth
from gpulse.dashboard.presenter import Presenter
from gpulse.dashboard.query_params import FleetParams

router = Router(tags=["overview"])


class HealthOut(BaseModel):
    kind: Literal["endpoint", "node"]
    name: str
    health: HealthLevel
    reason: str | None
    gpus: dict[str, HealthLevel] | None  # on a node's entry: the health of each of its GPUs, by UUID


def _describe_health(subject: EndpointHealth | NodeHealth) -> HealthOut:
    if isinstance(subject, EndpointHealth):
        row = subject.view.row
        return HealthOut(
            kind="endpoint", name=row.name, health=subject.level, reason=row.state_reason or None, gpus=None
        )
    gpus = {gpu.uuid: gpu.level for gpu in subject.gpus}
    return HealthOut(kind="node", name=subject.name, health=subject.level, reason=subject.reason or None, gpus=gpus)


@router.get("/overview", response=Page[HealthOut])
def list_health(request: HttpRequest, pagination: Query[Pagination], params: Query[FleetParams]) -> Page[HealthOut]:
    """List the health of each endpoint, node and GPU as the overview page shows it, worst first."""
    fleet_health = Presenter(timezone.now()).health
    subjects: list[EndpointHealth | NodeHealth] = [*fleet_health.endpoints(params.labels)]
    subjects += fleet_health.nodes(params.labels)
    matching = [subject for subject in subjects if subject.level.matches(params.state)]
    return pagination.of(sorted(matching, key=lambda subject: subject.level.rank), _describe_health)
