from django.http import Http404, HttpRequest, HttpResponse
from django.utils import timezone
from ninja import Query, Router
from pydantic import BaseModel

from endpoints.snapshot import load_picture
from gpulse.capacity.demand import sheets
from gpulse.capacity.demand.answer import DEFAULT_HEADROOM_PERCENT, Demand, DemandDetail, Headroom, Question
from gpulse.capacity.demand.detail import detail
from gpulse.capacity.demand.subjects import fleet_demand, subjects_of
from gpulse.core.api.pagination import Page, Window

router = Router(tags=["demand"])


class FleetQuestion(BaseModel):
    headroom_percent: Headroom = DEFAULT_HEADROOM_PERCENT


def demand_named(name: str, question: Question) -> DemandDetail:
    picture = load_picture(timezone.now())
    if not (views := [view for view in picture.endpoints if view.row.name == name]):
        raise Http404
    return detail(next(subjects_of(views, picture.now)), question)


@router.get("/demand", response=Page[Demand])
def list_demand(request: HttpRequest, window: Query[Window], question: Query[FleetQuestion]) -> Page[Demand]:
    return window.of(fleet_demand(load_picture(timezone.now()), question.headroom_percent), lambda one: one)


@router.get("/demand.csv", url_name="demand-csv")
def demand_csv(request: HttpRequest, question: Query[FleetQuestion]) -> HttpResponse:
    return sheets.of_fleet(fleet_demand(load_picture(timezone.now()), question.headroom_percent))


@router.get("/demand/{path:name}", response=DemandDetail)
def get_demand(request: HttpRequest, name: str, question: Query[Question]) -> DemandDetail:
    return demand_named(name, question)


@router.get("/forecast.csv", url_name="forecast-csv")
def forecast_csv(request: HttpRequest, endpoint: str) -> HttpResponse:
    return sheets.of_days(demand_named(endpoint, Question()))
