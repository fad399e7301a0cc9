"""Joins each app's routes into /api/v1, and gives every error one shape: {"detail": "one line"}."""

from django.core.exceptions import PermissionDenied, RequestDataTooBig
from django.http import Http404, HttpRequest, JsonResponse
from ninja.errors import HttpError, ValidationError

import alerts.api
import alerts.marks_api
import alerts.receiver_api
import alerts.silences_api
import alerts.tuning_api
import capacity.cost.api
import capacity.demand.api
import capacity.runs.api
import capacity.supply.api
import capacity.what_if.api
import core.accounts_api
import core.audit_api
import dashboard.board.api
import dashboard.comeback
import dashboard.compatibility
import dashboard.diagnose
import dashboard.fit
import dashboard.history_sheet
import dashboard.ledgers
import dashboard.status
import dashboard.supply.placement
import endpoints.api
import endpoints.past_api
import fleet.api
import fleet.keys_api
import inventory.api
import probes.api
from capacity.runs.target import Refused
from clients.json_shape import ShapeOverLimit
from core.errors import InputError, explain
from core.throttle import Throttled
from core.users import UserConflict
from endpoints.register import NameInUse
from fleet.exporters import NodeExists
from gpulse.api_parameters import refuse_ignored_input, without_parameters
from gpulse.api_schema import DescribedApi
from gpulse.limits import MeasuringParser

# core.gate signs every request in, and dashboard.api_docs is the documentation page.
api = DescribedApi(
    title="gpulse",
    version="1",
    urls_namespace="api",
    docs_url=None,
    docs_decorator=without_parameters,
    parser=MeasuringParser(),
)
api.add_decorator(refuse_ignored_input, mode="view")
for _router in (
    fleet.api.router,
    endpoints.api.router,
    endpoints.past_api.router,
    capacity.demand.api.router,
    capacity.what_if.api.router,
    probes.api.router,
    alerts.api.router,
    alerts.marks_api.router,
    alerts.receiver_api.router,
    alerts.silences_api.router,
    alerts.tuning_api.router,
    capacity.supply.api.router,
    dashboard.supply.placement.router,
    capacity.cost.api.router,
    capacity.runs.api.router,
    dashboard.board.api.router,
    dashboard.diagnose.router,
    dashboard.compatibility.router,
    dashboard.fit.router,
    dashboard.ledgers.router,
    dashboard.comeback.router,
    core.accounts_api.router,
    fleet.keys_api.router,
    core.audit_api.router,
    dashboard.history_sheet.router,
    dashboard.status.router,
    inventory.api.router,
):
    api.add_router("", _router)

_STATUS: dict[type[Exception], int] = {
    NameInUse: 409,
    NodeExists: 409,
    UserConflict: 409,
    Throttled: 429,
    Refused: 409,
    InputError: 400,
    PermissionDenied: 403,
    RequestDataTooBig: 413,
}


def _answer(request: HttpRequest, error: Exception | type[Exception]) -> JsonResponse:
    if isinstance(error, ValidationError):
        problem = min(error.errors, key=lambda problem: problem["type"] == "missing")
        place = ".".join(map(str, problem["loc"][2:] if problem["loc"][0] == "body" else problem["loc"][-1:]))
        detail, status = f"{place or 'the body'} {explain(problem)}", 422  # type: ignore[arg-type]
    elif isinstance(error, HttpError):
        detail, status = "the body is not valid JSON" if error.status_code == 400 else str(error), error.status_code
        if isinstance(error.__cause__, ShapeOverLimit):
            detail, status = f"the body {error.__cause__}", 413
    elif isinstance(error, Http404):
        detail, status = "there is nothing by that name", 404
    else:
        detail, status = str(error), next(code for kind, code in _STATUS.items() if isinstance(error, kind))
    return JsonResponse({"detail": detail}, status=status)


for _kind in (*_STATUS, ValidationError, HttpError, Http404):
    api.add_exception_handler(_kind, _answer)
