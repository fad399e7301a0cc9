"""The views that add, edit and remove endpoints."""

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from endpoints import losses
from endpoints.discovery import retirement
from endpoints.models import Endpoint
from endpoints.service import SaveResult, create_endpoint, update_endpoint, watch_discovery
from gpulse.common.errors import InputError
from gpulse.core.middleware.auth_middleware import role_required
from gpulse.core.models import Role
from gpulse.dashboard.forms.endpoint import KINDS, EndpointForm, kind_of
from gpulse.dashboard.submissions.versions import VERSION_FIELD, FormVersion, one_save_at_a_time
from probes.api import run_connection_test


@never_cache
@role_required(Role.OPERATOR)
@one_save_at_a_time
def edit_endpoint(request: HttpRequest, name: str | None = None) -> HttpResponse:
    endpoint = Endpoint.objects.filter(name=name).first() if name else None
    is_gone = bool(name) and endpoint is None
    if is_gone and VERSION_FIELD not in request.POST:
        raise Http404
    form = EndpointForm(request.POST or None, endpoint, kind_of(request.POST) if is_gone else request.GET.get("on"))
    version = FormVersion([endpoint.settings, endpoint.encrypted_credentials] if endpoint else None, request.POST)
    title = f"Edit {name}" if name else "Add an endpoint"
    context = {"title": title, "form": form, "name": name, "kinds": KINDS, "version": version}
    context["is_discovered"] = bool(endpoint and endpoint.discovery_key)
    spec = form.spec()
    if version.is_stale and is_gone:
        form.add_error(None, f"Not saved: {name} has been removed or renamed. Save again to add it as a new endpoint.")
    elif version.is_stale:
        form.add_error(None, version.conflict("this endpoint", [EndpointForm(None, endpoint)]))
    elif spec:
        try:
            if "test" in request.POST:
                return render(
                    request, "endpoint_form.html", context | {"connection_test": run_connection_test(spec, endpoint)}
                )
            if endpoint is None:
                create_endpoint(spec)
            elif update_endpoint(endpoint, spec) == SaveResult.KEY_DROPPED:
                messages.warning(
                    request,
                    "The endpoint's keys were dropped, because its scheme, host, port or CA changed. Enter them again.",
                )
        except InputError as error:
            form.add_error(None, f"Not saved: {error}.")
        else:
            return redirect("endpoint", spec.name)
    return render(request, "endpoint_form.html", context, status=400 if form.errors else 200)


@require_POST
@role_required(Role.OPERATOR)
def remove_endpoint(request: HttpRequest, name: str) -> HttpResponse:
    endpoint = get_object_or_404(Endpoint.with_retired, name=name)
    if not retirement.remove_endpoint(endpoint):
        messages.success(request, f"{name} has retired, and its rule leaves it alone until you watch it again.")
    else:
        messages.success(request, f"{name} is {'deleted' if endpoint.retired_at else 'no longer watched'}.")
    return redirect("discovery" if endpoint.discovery_key else "overview")


@require_POST
@role_required(Role.OPERATOR)
def accept_loss(request: HttpRequest, name: str) -> HttpResponse:
    try:
        losses.accept_loss(get_object_or_404(Endpoint, name=name))
    except InputError as error:
        messages.error(request, f"Nothing changed: {error}.")
    else:
        messages.success(request, "The loss is accepted. If the pods return, they are watched again.")
    return redirect("endpoint", name)


@require_POST
@role_required(Role.OPERATOR)
def watch_engine(request: HttpRequest, id: int) -> HttpResponse:
    if (endpoint := watch_discovery(id)) is None:
        messages.error(request, "That server has stopped, or is already watched.")
        return redirect("overview")
    return redirect("endpoint", endpoint.name)
