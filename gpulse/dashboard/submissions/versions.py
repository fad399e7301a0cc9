"""Keeps a form from overwriting settings that its user has not seen.

A form carries the version of the settings that it showed. If they have changed by the time it is sent, it comes back
with what was typed, what is stored now, and the new version, so that sending it again is a deliberate choice.
"""

import json
from collections.abc import Iterable
from functools import wraps
from typing import ParamSpec

from django import forms
from django.http import HttpRequest, HttpResponse, QueryDict
from django.utils.crypto import salted_hmac
from django.utils.html import format_html
from django.utils.safestring import SafeString

from gpulse.core.db.locks import exclusive
from gpulse.core.middleware.auth_middleware import View
from gpulse.dashboard.submissions.requests import is_connection_test

P = ParamSpec("P")
VERSION_FIELD = "stored_version"
_MAX_DIFFERENCES = 12
_MAX_SHOWN_CHARACTERS = 120


class FormVersion:
    """Compares the version of stored settings, given as JSON values, with the version that a form sent back."""

    def __init__(self, stored: object, sent: QueryDict | None) -> None:
        self._sent = sent or QueryDict()
        self.current = version_of(stored)
        # A request without a version is not checked, like an HTTP request without If-Match.
        shown = self._sent.get(VERSION_FIELD, self.current)
        self.is_stale = shown != self.current and not is_connection_test(self._sent)
        self.to_send = self.current if self.is_stale else shown

    @property
    def input(self) -> SafeString:
        """Return the hidden field for the form's template."""
        return format_html('<input type="hidden" name="{}" value="{}">', VERSION_FIELD, self.to_send)

    def conflict(self, what: str, stored_forms: Iterable[forms.Form]) -> str:
        """Return the error for a stale form. `stored_forms` are unbound forms that show what is stored now."""
        return (
            f"Not saved: {what} changed after you opened this form. {differences(stored_forms, self._sent)}"
            "What you typed is still here: save again to replace what is stored."
        )


def version_of(stored: object) -> str:
    return salted_hmac("gpulse stored version", json.dumps(stored, sort_keys=True), algorithm="sha256").hexdigest()[:32]


def differences(stored_forms: Iterable[forms.Form], sent: QueryDict) -> str:
    """Return a sentence that lists each stored value that differs from the one sent, leaving out secrets.

    Where a page has several forms with the same labels, each form's `place`, such as " of row 2", tells them apart.
    """
    changes = []
    for field in (field for form in stored_forms for field in form):
        stored, typed = _as_text(field.value()), _as_text(sent.get(field.html_name))
        is_secret = field.widget_type == "password" or "data-secret" in field.field.widget.attrs
        if is_secret or field.is_hidden or field.field.disabled or field.widget_type == "checkbox":
            continue
        choices = [(_as_text(value), str(label)) for value, label in getattr(field.field, "choices", [])]
        if choices:  # a select with no value shows its first choice
            stored, typed = (dict(choices).get(value, choices[0][1]) for value in (stored, typed))
        if stored != typed:
            shown = f"“{stored[:_MAX_SHOWN_CHARACTERS]}”" if stored else "empty"
            changes.append(f"{field.label}{getattr(field.form, 'place', '')} is {shown}")
    more = f"; and {len(changes) - _MAX_DIFFERENCES} more" if len(changes) > _MAX_DIFFERENCES else ""
    return f"As it is stored now, {'; '.join(changes[:_MAX_DIFFERENCES])}{more}. " if changes else ""


def _as_text(value: object) -> str:
    return "" if value is None else " ".join(str(value).split())


def one_save_at_a_time(view: View[P, HttpResponse]) -> View[P, HttpResponse]:
    """Hold a lock while the view handles a POST, so that two forms cannot both pass the check and then both save."""

    @wraps(view)
    def locked(request: HttpRequest, /, *args: P.args, **kwargs: P.kwargs) -> HttpResponse:
        if request.method != "POST" or is_connection_test(request.POST):
            return view(request, *args, **kwargs)
        with exclusive("versioned-forms", wait=True):
            return view(request, *args, **kwargs)

    return locked
