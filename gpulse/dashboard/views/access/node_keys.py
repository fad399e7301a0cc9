"""The pages that add nodes and list their keys."""

from urllib.parse import urlsplit

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST, require_safe

from fleet import enrolment, installer
from fleet.api.node_keys import InstallOptions, all_keys, make_install_commands
from fleet.models import Node
from gpulse.clients.addresses import is_loopback
from gpulse.common.errors import InputError
from gpulse.core.middleware.auth_middleware import role_required
from gpulse.core.models import Role
from gpulse.dashboard.name_filter import filtered_page


@never_cache
@role_required(Role.ADMIN)
def add_node(request: HttpRequest) -> HttpResponse:
    server = urlsplit(installer.server_url(request))
    context = {"title": "Add a node", "is_loopback": is_loopback(server.hostname or ""), "scheme": server.scheme}
    if request.method == "POST":
        context["commands"] = make_install_commands(
            request, InstallOptions(may_replace_nodes="replace" in request.POST)
        )
    return render(request, "add_node.html", context)


@require_safe
@role_required(Role.ADMIN)
def page(request: HttpRequest) -> HttpResponse:
    return _show(request)


@require_POST
@role_required(Role.ADMIN)
def revoke(request: HttpRequest, name: str) -> HttpResponse:
    try:
        enrolment.revoke_key(get_object_or_404(Node, name=name), timezone.now())
    except InputError as error:
        return _show(request, error)
    messages.success(request, f"{name}'s key is revoked. Its reports are refused until you approve it again.")
    return redirect("node-keys")


def _show(request: HttpRequest, problem: InputError | None = None) -> HttpResponse:
    keys = sorted(all_keys(), key=lambda key: (key.takeover is None, key.state != "revoked"))
    context = {"title": "Node keys", "problem": problem, **filtered_page(request, keys, lambda key: key.name)}
    return render(request, "access/node_keys.html", context, status=400 if problem else 200)
