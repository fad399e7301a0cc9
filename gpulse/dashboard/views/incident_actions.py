"""The views behind the buttons on an incident's page."""

from collections.abc import Callable

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.http import require_http_methods
from pydantic import ValidationError

from gpulse.alerts.incidents import acknowledgements
from gpulse.alerts.models import Incident
from gpulse.alerts.silences import SilenceSpec, add_silence, matcher_for
from gpulse.common.errors import InputError, describe_validation_error
from gpulse.core.middleware.auth_middleware import require
from gpulse.core.models import Role

Action = Callable[[HttpRequest, Incident, str], object]


@require_http_methods(["GET", "POST"])
def act(request: HttpRequest, id: int, action: Action, anchor: str = "") -> HttpResponse:
    """Run `action` on the incident, and redirect to its page with any error as a message."""
    if request.method == "GET":  # someone who had to sign in again is redirected here with a GET
        return redirect(reverse("incident", args=[id]) + anchor)
    actor = require(request, Role.OPERATOR).name
    try:
        action(request, get_object_or_404(Incident, pk=id), actor)
    except ValidationError as error:
        problem = error.errors()[0]
        messages.error(request, f"Nothing was done: the {problem['loc'][0]} {describe_validation_error(problem)}.")
    except InputError as error:
        messages.error(request, f"Nothing was done: {error}.")
    else:
        return redirect(reverse("incident", args=[id]) + anchor)
    return redirect("incident", id)


def acknowledge(request: HttpRequest, incident: Incident, actor: str) -> None:
    acknowledgements.acknowledge(incident, actor, timezone.now())


def unacknowledge(request: HttpRequest, incident: Incident, actor: str) -> None:
    acknowledgements.take_back(incident, actor, timezone.now())


def add_note(request: HttpRequest, incident: Incident, actor: str) -> None:
    acknowledgements.add_note(
        incident, acknowledgements.IncidentNote(text=request.POST.get("note", "")), actor, timezone.now()
    )


def silence(request: HttpRequest, incident: Incident, actor: str) -> None:
    given = {"duration": request.POST.get("duration", ""), "comment": f"incident {incident.pk}"}
    add_silence(SilenceSpec.model_validate(matcher_for(incident).model_dump() | given), actor, timezone.now())
