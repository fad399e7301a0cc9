"""The Tokens page."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from gpulse.common.errors import InputError
from gpulse.core.api.accounts import TokenSpec, describe_token, new_token, take_over_token, tokens_newest_first
from gpulse.core.middleware.audit_middleware import set_audit_detail
from gpulse.core.middleware.auth_middleware import role_required
from gpulse.core.models import Role, Token
from gpulse.dashboard.forms.access import TokenForm


@never_cache
@role_required(Role.ADMIN)
def page(request: HttpRequest) -> HttpResponse:
    form, created = TokenForm(request.POST if request.method == "POST" else None, label_suffix=""), None
    if form.is_valid():
        given = form.cleaned_data | {"expires_in": form.cleaned_data["expires_in"] or None}
        try:
            if spec := form.validated(TokenSpec, given):
                form, created = TokenForm(label_suffix=""), new_token(request, spec)
        except InputError as error:
            form.add_error(None, f"Not created: {error}.")
    tokens = [describe_token(token) for token in tokens_newest_first()]
    context = {"title": "Tokens", "tokens": tokens, "form": form, "created": created}
    return render(request, "access/tokens.html", context, status=400 if form.errors else 200)


@require_POST
@role_required(Role.ADMIN)
def take_over(request: HttpRequest, id: int) -> HttpResponse:
    messages.success(request, f"You have taken over {take_over_token(request, id).name}.")
    return redirect("tokens")


@require_POST
@role_required(Role.ADMIN)
def revoke(request: HttpRequest, id: int) -> HttpResponse:
    token = get_object_or_404(Token, pk=id)
    set_audit_detail(request, str(token))
    token.delete()
    messages.success(request, f"{token.name} is revoked.")
    return redirect("tokens")
