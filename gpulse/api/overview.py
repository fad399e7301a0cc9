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
    gpus: dict[str, HealthLevel] | None  # of a node, by UUID


def _describe_health(one: EndpointHealth | NodeHealth) -> HealthOut:
    if isinstance(one, EndpointHealth):
        row = one.view.row
        return HealthOut(kind="endpoint", name=row.name, health=one.health, reason=row.state_reason or None, gpus=None)
    gpus = {card.uuid: card.health for card in one.gpus}
    return HealthOut(kind="node", name=one.name, health=one.health, reason=one.reason or None, gpus=gpus)


@router.get("/overview", response=Page[HealthOut])
def list_health(request: HttpRequest, window: Query[Pagination], wanted: Query[FleetParams]) -> Page[HealthOut]:
    """The health of each endpoint, node and GPU as the overview shows it, the worst first."""
    standings = Presenter(timezone.now()).standings
    everything: list[EndpointHealth | NodeHealth] = [*standings.endpoints(wanted.labels)]
    everything += standings.nodes(wanted.labels)
    matching = [one for one in everything if one.health.fits(wanted.state)]
    return window.of(sorted(matching, key=lambda one: one.health.rank), _describe_health)
