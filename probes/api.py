from asgiref.sync import async_to_sync
from django.http import HttpRequest
from ninja import Router
from pydantic import BaseModel

from core.gate import require
from core.models import Role
from endpoints.models import Endpoint
from endpoints.register import credentials_for, drops_secrets
from endpoints.spec import EndpointSpec
from probes.trial import Attempt, try_connection

router = Router(tags=["endpoints"])
_SECRETS_WITHHELD = Attempt(
    target="the stored secrets",
    ok=None,
    detail="they were given for another scheme, host, port or CA. Enter them again to use them here",
)


class TrialOut(BaseModel):
    ok: bool
    attempts: list[Attempt]


def run_trial(spec: EndpointSpec, stored: Endpoint | None) -> TrialOut:
    credentials = credentials_for(spec, stored)
    attempts = async_to_sync(try_connection)(credentials.hide_queries(spec), credentials)
    if stored and drops_secrets(spec, stored):
        attempts.append(_SECRETS_WITHHELD)
    return TrialOut(ok=not any(attempt.ok is False for attempt in attempts), attempts=attempts)


@router.post("/connection-tests", response=TrialOut)
def test_connection(request: HttpRequest, spec: EndpointSpec) -> TrialOut:
    """Takes an endpoint's settings, and saves nothing. An omitted secret is that of the endpoint with this name."""
    require(request, Role.OPERATOR)
    return run_trial(spec, Endpoint.objects.filter(name=spec.name).first())
