"""The page of silences and maintenance windows."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.http import require_POST, require_safe

from alerts import retuning
from alerts.known_names import known_names, warnings_for
from alerts.matching import Matcher
from alerts.models import Silence
from alerts.rules.base import clock
from alerts.silences import SilenceSpec, add_silence, end_silence, silences_that_are
from alerts.spec import AlertSettings
from alerts.windows import MaintenanceWindow
from core.audit_trail import note
from core.errors import InputError
from core.gate import needs, require
from core.models import Role
from dashboard.alert_forms import SilenceForm, WindowForm

_MOST_ENDED = 10


@require_safe
def page(request: HttpRequest) -> HttpResponse:
    return _show(request)


@require_POST
def add(request: HttpRequest) -> HttpResponse:
    actor, form = require(request, Role.OPERATOR).name, SilenceForm(request.POST)
    if form.is_valid() and (spec := form.validated(SilenceSpec, form.given())):
        try:
            silence = add_silence(spec, actor, timezone.now())
        except InputError as error:
            form.add_error(None, f"Not saved: {error}")
        else:
            return _done(request, f"Silenced {spec.describe()} until {clock(silence.ends_at)}.", spec)
    return _show(request, form=form)


@require_POST
def end(request: HttpRequest, id: int, incident: int | None = None) -> HttpResponse:
    actor = require(request, Role.OPERATOR).name
    end_silence(get_object_or_404(Silence, pk=id), actor, timezone.now())
    return redirect("incident", incident) if incident else _done(request, f"Silence {id} has ended.")


@require_POST
@needs(Role.ADMIN)
def add_window(request: HttpRequest) -> HttpResponse:
    form = WindowForm(request.POST, prefix="window")
    if form.is_valid() and (window := form.validated(MaintenanceWindow, form.given())):
        try:
            retuning.save_window(window)
        except InputError as error:
            form.add_error(None, f"Not saved: {error}")
        else:
            return _done(request, f"Saved the window {window.name}.", window)
    return _show(request, window_form=form)


@require_POST
@needs(Role.ADMIN)
def remove_window(request: HttpRequest, name: str) -> HttpResponse:
    retuning.remove_window(name)
    return _done(request, f"The window {name} is removed.")


def _done(request: HttpRequest, news: str, matcher: Matcher | None = None) -> HttpResponse:
    note(request, news)
    messages.success(request, news)
    for warning in warnings_for(matcher) if matcher else []:
        messages.warning(request, warning)
    return redirect(reverse("silences") + "#")  # else the browser keeps the form's anchor, below the news


def _show(request: HttpRequest, **refused: SilenceForm | WindowForm) -> HttpResponse:
    now = timezone.now()
    context = {
        "title": "Silences",
        "now": now,
        "silences": Silence.objects.filter(ends_at__gt=now).order_by("starts_at"),
        "ended": silences_that_are("ended", now)[:_MOST_ENDED],
        "windows": [(window, window.ends_at(now)) for window in AlertSettings.load().maintenance],
        "known": known_names(),
        "form": SilenceForm(None, initial={"duration": "1h", **request.GET.dict()}),
        "window_form": WindowForm(None, prefix="window"),
    }
    return render(request, "silences.html", context | refused, status=400 if refused else 200)
