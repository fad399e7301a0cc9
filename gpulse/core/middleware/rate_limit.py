"""How often one user or token may send something. Reading is not counted."""

from django.http import HttpRequest, HttpResponse

from gpulse.common.token_bucket import Rate
from gpulse.core.auth.principals import Principal
from gpulse.core.middleware.limit_responses import too_many

UPLOAD_PATHS = frozenset(
    {"/diagnose", "/api/v1/diagnose", "/benchmarks/upload", "/api/v1/benchmarks/upload", "/api/v1/fleet.yaml"}
)
UPLOADS = Rate(per_second=2, burst=120)
ENROLMENTS = Rate(per_second=20, burst=5000)
CHANGES = Rate(per_second=50, burst=10_000)


def is_reading(method: str | None) -> bool:
    return method in ("GET", "HEAD", "OPTIONS")


def refuse_if_too_often(request: HttpRequest, principal: Principal) -> HttpResponse | None:
    if is_reading(request.method):
        return None
    if request.path in UPLOAD_PATHS:
        rate, what = UPLOADS, "uploads"
    elif request.resolver_match and request.resolver_match.view_name == "enrol":
        rate, what = ENROLMENTS, "enrolments"
    else:
        rate, what = CHANGES, "changes"
    if wait := rate.wait_for(principal):
        return too_many(f"too many {what} from {principal.name}: the limit is {rate}", wait).response(request.path)
    return None
