"""Leads a person back to a form that could not be carried out, usually because their sign-in had ended.

What was typed is kept in the browser (`static/drafts.js`) and not on the server, since a single sign-on proxy may
reject the form before gpulse sees it. The form is never sent again automatically, so signing in cannot carry out a
request that another site forged.
"""

import re
from datetime import timedelta

from django.conf import settings
from django.contrib import messages
from django.contrib.auth.views import redirect_to_login
from django.core import signing
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.middleware.csrf import CsrfViewMiddleware
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils.deprecation import MiddlewareMixin

from gpulse.alerts.incidents.acknowledgements import MAX_NOTE_LENGTH
from gpulse.core.middleware.auth_middleware import known_principal
from gpulse.core.middleware.rate_limit import is_safe_method
from gpulse.dashboard.submissions.requests import is_form_post, is_page, referring_page

# static/drafts.js uses these three values too.
_VISIT_FIELD = "visit"
_RECEIPT_COOKIE = "gpulse_received_"
_RETURN_FRAGMENT = "#unsent"

_NOTE_COOKIE = "gpulse_unsent_note"
_COOKIE_LIFETIME = timedelta(days=1)
_NOT_RECEIVED = (403, 413, 429)


class RecoveryMiddleware(MiddlewareMixin):
    def process_response(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        if not is_page(request):
            return response
        if response.status_code == 405:
            return _wrong_method(request, response)
        if not is_form_post(request) or request.path == reverse("sign-in"):
            return response
        if known_principal(request) is None:
            return _sign_in_and_return(request) if response.status_code == 302 else response
        if response.status_code < 500 and response.status_code not in _NOT_RECEIVED:
            _add_receipt(request, response)
        return response


def _wrong_method(request: HttpRequest, refusal: HttpResponseBase) -> HttpResponse:
    """Replace a bare 405 with a redirect or a page.

    Signing in again, at gpulse or at a proxy, may end in a GET of the URL that a form was posted to.
    """
    if is_safe_method(request.method):
        messages.warning(request, "Nothing was changed: that URL only takes a form. Send the form again from its page.")
        return redirect(reverse("overview") + _RETURN_FRAGMENT)
    context = {"title": "Method not allowed", "detail": "this page does not take that kind of request"}
    response = render(request, "refused.html", context, status=405)
    response["Allow"] = refusal["Allow"]
    return response


def _sign_in_and_return(request: HttpRequest) -> HttpResponse:
    """Redirect to the sign-in page, and from there to the form's page instead of the URL that it was sent to."""
    response = redirect_to_login(referring_page(request) or request.get_full_path())
    if request.content_type == "multipart/form-data":  # do not parse an unauthenticated upload
        return response
    if _VISIT_FIELD not in request.POST and (note := request.POST.get("note")) and _has_csrf_token(request):
        signed_note = signing.dumps(note[:MAX_NOTE_LENGTH], salt=_NOTE_COOKIE, compress=True)
        response.set_cookie(
            _NOTE_COOKIE, signed_note, _COOKIE_LIFETIME, secure=settings.SESSION_COOKIE_SECURE, httponly=True
        )
    return response


def show_unsent_note(request: HttpRequest, response: HttpResponse) -> None:
    """After a sign-in, show the text of an incident note that was refused because its author was signed out.

    This is for browsers without JavaScript, where `static/drafts.js` cannot keep the text and a cookie does instead.
    """
    if signed_note := request.COOKIES.get(_NOTE_COOKIE):
        response.delete_cookie(_NOTE_COOKIE)
        try:
            note = signing.loads(signed_note, salt=_NOTE_COOKIE)
        except signing.BadSignature:
            return
        messages.warning(request, f"You were signed out, so this note was not added: {note}")


def _has_csrf_token(request: HttpRequest) -> bool:
    def view(request: HttpRequest) -> HttpResponse:
        return HttpResponse()

    return CsrfViewMiddleware(view).process_view(request, view, (), {}) is None


def _add_receipt(request: HttpRequest, response: HttpResponseBase) -> None:
    """Set a cookie that says the form reached its view, so that `static/drafts.js` discards its saved draft."""
    if re.fullmatch(r"[0-9a-f]{16}", visit := request.POST.get(_VISIT_FIELD, "")):
        response.set_cookie(_RECEIPT_COOKIE + visit, "1", _COOKIE_LIFETIME, samesite="Lax")


def csrf_failure(request: HttpRequest, reason: str = "") -> HttpResponse:
    context = {"title": "Not sent", "reason": reason, "back": referring_page(request)}
    return render(request, "csrf_failure.html", context, status=403)
