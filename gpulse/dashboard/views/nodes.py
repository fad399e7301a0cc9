"""The form that adds a node by its dcgm-exporter, and tests the connection first if asked."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from fleet import enrolment, exporters
from fleet.exporter_reports import reading_of
from fleet.exporters import ExporterSpec
from fleet.ingest import inventory
from fleet.models import Node
from gpulse.common.errors import InputError
from gpulse.core.middleware.audit_middleware import set_audit_detail
from gpulse.core.middleware.auth_middleware import role_required
from gpulse.core.models import Role
from gpulse.dashboard.forms.exporter import ExporterForm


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


@require_POST
@role_required(Role.ADMIN)
def remove_node(request: HttpRequest, name: str) -> HttpResponse:
    get_object_or_404(Node, name=name).delete()
    messages.success(request, f"{name} is removed, and its key no longer works.")
    return redirect("node-keys" if "listed" in request.GET else "overview")


@require_POST
@role_required(Role.ADMIN)
def approve_takeover(request: HttpRequest, name: str) -> HttpResponse:
    node, rival = get_object_or_404(Node, name=name), request.POST.get("rival", "")
    if rival == node.rival_digest and enrolment.approve_takeover(node, rival):
        set_audit_detail(request, f"for the machine at {node.rival_address}")
    else:
        set_audit_detail(request, "nothing was approved")
        messages.error(request, "Another machine has asked since. Nothing was approved.")
    return redirect("node-keys") if "listed" in request.GET else redirect("node", name)


@require_POST
@role_required(Role.OPERATOR)
def forget_missing_gpus(request: HttpRequest, name: str) -> HttpResponse:
    messages.success(request, f"Forgot {inventory.forget_missing_gpus(get_object_or_404(Node, name=name))} GPU(s).")
    return redirect("node", name)
