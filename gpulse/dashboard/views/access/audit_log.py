"""The Audit log page."""

from urllib.parse import urlencode

from django.conf import settings
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe

from gpulse.core.audit.log import AuditFilter
from gpulse.core.middleware.auth_middleware import role_required
from gpulse.core.models import AuditEntry, Role
from gpulse.dashboard.forms.access import AuditFilterForm

_PER_PAGE = 50


@require_safe
@role_required(Role.ADMIN)
def page(request: HttpRequest) -> HttpResponse:
    form = AuditFilterForm(request.GET, label_suffix="")
    given = form.filled_values()
    audit_filter = form.validated(AuditFilter, given)
    entries = audit_filter.entries() if audit_filter and not form.errors else AuditEntry.objects.none()
    context = {
        "title": "Audit log",
        "form": form,
        "filters": urlencode(given),
        "entries": Paginator(entries, _PER_PAGE).get_page(request.GET.get("page")),
        "retention": settings.AUDIT_RETENTION,
    }
    return render(request, "access/audit.html", context, status=400 if form.errors else 200)
