"""The page of one change, and the form that adds a deploy marker."""

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone

from endpoints.api.changes import add_marker, change_detail
from endpoints.models import Endpoint
from gpulse.alerts.models import Incident
from gpulse.core.middleware.audit_middleware import set_audit_detail
from gpulse.core.middleware.auth_middleware import role_required
from gpulse.core.models import Role
from gpulse.dashboard.forms.marker import MarkerForm
from gpulse.dashboard.presenter import Presenter
from gpulse.dashboard.views.live_pages import Context, LivePage, Query, verdict_context
from gpulse.protocol.changes import MarkerIn


def _change(fleet: Presenter, query: Query, id: int) -> Context:
    if (change := change_detail(id)) is None:
        raise Http404
    regressions = Incident.objects.filter(
        endpoint=change.endpoint, rule="regression", opened_at__gte=change.deploy[0].at
    )
    of_deploy = regressions.filter(figures__change_id__in=[related.id for related in change.deploy])
    return {
        "title": f"Change {id} of {change.endpoint}",
        "incident_id": of_deploy.order_by("-pk").values_list("pk", flat=True).first(),
        **verdict_context(change),
    }


@role_required(Role.OPERATOR)
def mark_deploy(request: HttpRequest, name: str) -> HttpResponse:
    get_object_or_404(Endpoint.objects.only("pk"), name=name)
    form = MarkerForm(request.POST if request.method == "POST" else None)
    if form.is_valid() and (marker := form.validated(MarkerIn, {"endpoint": name, **form.filled_values()})):
        if (change := add_marker(marker, timezone.now())) is None:
            raise Http404
        set_audit_detail(request, f"deploy marker {change.pk}: {marker.summary}")
        return redirect("change", change.pk)
    context = {"title": f"Mark a deploy of {name}", "name": name, "form": form}
    return render(request, "mark_deploy.html", context, status=400 if form.errors else 200)


CHANGE = LivePage("live/change.html", _change)
