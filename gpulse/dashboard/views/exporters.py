"""The form that adds a node by its dcgm-exporter, and tests the connection first if asked."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache

from fleet import exporters
from fleet.exporter_reports import reading_of
from fleet.exporters import ExporterSpec
from gpulse.common.errors import InputError
from gpulse.core.middleware.auth_middleware import role_required
from gpulse.core.models import Role
from gpulse.dashboard.forms.base import SpecForm, text_field


class ExporterForm(SpecForm):
    dcgm = text_field("Exporter's address")
    name = text_field("Name")


@never_cache
@role_required(Role.ADMIN)
def add_exporter(request: HttpRequest) -> HttpResponse:
    form = ExporterForm(request.POST if request.method == "POST" else None)
    context = {"title": "Add a node", "form": form}
    values = {name: value for name, value in form.cleaned_data.items() if value} if form.is_valid() else None
    if values is not None and (spec := form.validated(ExporterSpec, values)):
        try:
            if "test" not in request.POST:
                return redirect("node", exporters.add(spec).name)
            page = exporters.scrape_now(spec)
            context |= {"found": page, "gpus": [reading_of(card) for card in page.cards]}
        except InputError as error:
            form.add_error(None, f"{'The test failed' if 'test' in request.POST else 'Not saved'}: {error}.")
    return render(request, "add_exporter.html", context, status=400 if form.errors else 200)
