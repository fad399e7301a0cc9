"""The forms and buttons that change something."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from core.audit_trail import note
from core.errors import InputError
from core.gate import needs
from core.models import Role
from dashboard.endpoint_form import KINDS, EndpointForm
from endpoints.models import Endpoint
from endpoints.register import Change, create_endpoint, update_endpoint, watch_discovery
from fleet import enrolment, inventory
from fleet.models import Node
from probes.api import run_trial


@never_cache
@needs(Role.OPERATOR)
def edit_endpoint(request: HttpRequest, name: str | None = None) -> HttpResponse:
    endpoint = get_object_or_404(Endpoint, name=name) if name else None
    form = EndpointForm(request.POST or None, endpoint, request.GET.get("on"))
    context = {"title": f"Edit {name}" if name else "Add an endpoint", "form": form, "name": name, "kinds": KINDS}
    if spec := form.spec():
        try:
            if "test" in request.POST:
                return render(request, "endpoint_form.html", context | {"trial": run_trial(spec, endpoint)})
            if endpoint is None:
                create_endpoint(spec)
            elif update_endpoint(endpoint, spec) == Change.KEY_DROPPED:
                messages.warning(request, "Its keys were dropped, because it has a new host. Edit it to set them.")
        except InputError as error:
            form.add_error(None, f"Not saved: {error}.")
        else:
            return redirect("endpoint", spec.name)
    return render(request, "endpoint_form.html", context, status=400 if form.errors else 200)


@require_POST
@needs(Role.OPERATOR)
def remove_endpoint(request: HttpRequest, name: str) -> HttpResponse:
    get_object_or_404(Endpoint, name=name).delete()
    messages.success(request, f"{name} is no longer watched.")
    return redirect("overview")


@require_POST
@needs(Role.OPERATOR)
def watch_engine(request: HttpRequest, id: int) -> HttpResponse:
    if (endpoint := watch_discovery(id)) is None:
        messages.warning(request, "That server has stopped, or is already watched.")
        return redirect("overview")
    return redirect("endpoint", endpoint.name)


@require_POST
@needs(Role.ADMIN)
def remove_node(request: HttpRequest, name: str) -> HttpResponse:
    get_object_or_404(Node, name=name).delete()
    messages.success(request, f"{name} is removed, and its key no longer works.")
    return redirect("node-keys" if "listed" in request.GET else "overview")


@require_POST
@needs(Role.ADMIN)
def approve_takeover(request: HttpRequest, name: str) -> HttpResponse:
    node, rival = get_object_or_404(Node, name=name), request.POST.get("rival", "")
    if rival == node.rival_digest and enrolment.approve_takeover(node, rival):
        note(request, f"for the machine at {node.rival_address}")
    else:
        note(request, "nothing was approved")
        messages.warning(request, "Another machine has asked since. Nothing was approved.")
    return redirect("node-keys") if "listed" in request.GET else redirect("node", name)


@require_POST
@needs(Role.OPERATOR)
def forget_missing_gpus(request: HttpRequest, name: str) -> HttpResponse:
    messages.success(request, f"Forgot {inventory.forget_missing_gpus(get_object_or_404(Node, name=name))} GPU(s).")
    return redirect("node", name)
