"""/healthz, and what gpulse says when it fails."""

from django.contrib.auth.decorators import login_not_required
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse, JsonResponse

from core import vitals


@login_not_required
def healthz(request: HttpRequest) -> HttpResponse:
    try:
        vitals.last_beat(vitals.EVALUATION)
    except DatabaseError:
        return HttpResponse("the database does not answer\n", "text/plain", status=503)
    return HttpResponse("ok\n", "text/plain")


def server_error(request: HttpRequest) -> HttpResponse:
    """It touches no database, which may be the trouble."""
    detail = "gpulse could not answer; its log says why, and /healthz whether its database is up"
    if request.path.startswith("/api/"):
        return JsonResponse({"detail": detail}, status=500)
    return HttpResponse(f"{detail}\n", "text/plain", status=500)
