"""Authenticates requests. Every view needs at least the viewer role, unless it is marked `login_not_required`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponseBase, JsonResponse
from django.middleware.csrf import CsrfViewMiddleware
from django.utils.deprecation import MiddlewareMixin

from gpulse.core.auth import sso
from gpulse.core.auth.principals import (
    Principal,
    Via,
    is_bearer,
    is_own_token,
    principal_for_header,
    principal_for_user,
)
from gpulse.core.middleware.rate_limit import check_rate_limit
from gpulse.core.models import Role

P = ParamSpec("P")
R = TypeVar("R")
View = Callable[Concatenate[HttpRequest, P], R]

_PRINCIPAL = "gpulse.principal"
SSO_REFUSAL = "gpulse.sso-refusal"
_API_PATHS = ("/api/", "/metrics")


def principal_of(request: HttpRequest) -> Principal | None:
    """Identify the caller by token, or else by password session, or else by single sign-on header."""
    if _PRINCIPAL not in request.META:
        request.META[_PRINCIPAL] = _identify(request)
    return known_principal(request)


def known_principal(request: HttpRequest) -> Principal | None:
    """Return the caller if `principal_of` has identified one already. This runs no query."""
    principal: Principal | None = request.META.get(_PRINCIPAL)
    return principal


def _identify(request: HttpRequest) -> Principal | None:
    if is_own_token(header := request.headers.get("Authorization", "")):
        return principal_for_header(header)
    try:
        return principal_for_user(request.user) or principal_for_user(sso.user_named_in(getattr(request, "scope", {})))
    except PermissionDenied as error:
        request.META[SSO_REFUSAL] = str(error)
        return None


def require(request: HttpRequest, role: Role) -> Principal:
    """Return the caller, or raise PermissionDenied if the caller lacks the role."""
    principal = principal_of(request)
    if principal is None or not principal.can(role):
        raise PermissionDenied(f"this needs the {role} role")
    return principal


def role_required(role: Role) -> Callable[[View[P, R]], View[P, R]]:
    """Decorate a view so that it needs the role."""

    def decorate(view: View[P, R]) -> View[P, R]:
        @wraps(view)
        def guarded(request: HttpRequest, /, *args: P.args, **kwargs: P.kwargs) -> R:
            require(request, role)
            return view(request, *args, **kwargs)

        return guarded

    return decorate


class AuthMiddleware(MiddlewareMixin):
    """Checks the caller's credential, rate limit and CSRF token.

    It skips views marked with Django's `login_not_required`, which are public or check a credential of their own.
    """

    def process_view(
        self, request: HttpRequest, view: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> HttpResponseBase | None:
        if not getattr(view, "login_required", True):
            return None
        principal = principal_of(request)
        if principal is None:
            if is_bearer(request.headers.get("Authorization", "")) or request.path.startswith(_API_PATHS):
                return unauthorized()
            return redirect_to_login(request.get_full_path())
        if not principal.can(Role.VIEWER):
            return JsonResponse({"detail": "an agent token can only enrol nodes"}, status=403)
        if rate_limited := check_rate_limit(request, principal):
            return rate_limited
        if principal.via == Via.TOKEN:
            request.csrf_processing_done = True  # type: ignore[attr-defined]  # a browser never adds a token by itself
            return None
        # django-ninja exempts its views from the CSRF check, so a browser's request is checked here for all of them.
        return CsrfViewMiddleware(self.get_response).process_view(request, require, args, kwargs)  # type: ignore[arg-type]


def unauthorized(detail: str = "sign in, or send a valid token as `Authorization: Bearer TOKEN`") -> JsonResponse:
    return JsonResponse({"detail": detail}, status=401, headers={"WWW-Authenticate": "Bearer"})
