"""Writes every request that could change something to the audit log, so that a new route cannot forget to.

Of a body, only the name that it gives to something is kept. The query string is not kept at all.
"""

import json
import logging
from contextlib import suppress

from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.utils.deprecation import MiddlewareMixin

from core import audit
from core.access import Via
from core.gate import known_principal
from core.models import Outcome

logger = logging.getLogger(__name__)

# They take a POST only because their question is long, and store nothing.
CALCULATORS = {"/diagnose", "/compatibility", "/fit", "/placement"}
CALCULATORS |= {"/api/v1/diagnose", "/api/v1/fit", "/api/v1/placement", "/api/v1/placement.csv"}
_NOTE, _STRANGER = "gpulse.audit.note", "gpulse.audit.stranger"
_ACTIONS = {"sign-in": "sign in", "sign-out": "sign out", "enrol": "enrol"}
_REFUSALS = (401, 403, 409, 429)


def note(request: HttpRequest, detail: str) -> None:
    """Says more than the route does. It must hold no secret."""
    request.META[_NOTE] = detail


def attribute(request: HttpRequest, name: str) -> None:
    """For someone who is not signed in yet."""
    request.META[_STRANGER] = name


class AuditMiddleware(MiddlewareMixin):
    def process_response(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        status, route = response.status_code, request.resolver_match
        if (
            request.method in ("GET", "HEAD", "OPTIONS")
            or request.path in CALCULATORS
            or route is None
            or status == 405
        ):
            return response
        if (actor := _actor_of(request)) is None:
            return response
        outcome = Outcome.DONE if status < 400 else Outcome.REFUSED if status in _REFUSALS else Outcome.FAILED
        action = _ACTIONS.get(route.view_name, f"{request.method} {request.path}")
        detail = request.META.get(_NOTE) or (_subject(request, response) if status < 400 else f"status {status}")
        try:
            audit.record(actor, action, detail, outcome)
        except DatabaseError as error:  # the change is made, so its answer must still go out
            logger.error("Not in the audit log: %r by %r, %s: %s", action, actor.name, outcome, error)
        return response


def _actor_of(request: HttpRequest) -> audit.Actor | None:
    """None for a node's report, and for a stranger who was turned away."""
    address = request.META.get("REMOTE_ADDR", "")
    if _STRANGER in request.META:
        return audit.Actor(request.META[_STRANGER], Via.PASSWORD, address)
    principal = known_principal(request)
    return audit.Actor(principal.name, principal.via, address) if principal else None


def _subject(request: HttpRequest, response: HttpResponseBase) -> str:
    """What was made, which the path cannot say."""
    if isinstance(response, HttpResponse) and response.get("Content-Type", "").startswith("application/json"):
        with suppress(ValueError, AttributeError):
            answer = json.loads(response.content)
            return str(answer.get("name") or answer.get("id") or "")
    elif request.content_type == "application/x-www-form-urlencoded":
        return ("only tested: " if "test" in request.POST else "") + request.POST.get("name", "")
    return ""
