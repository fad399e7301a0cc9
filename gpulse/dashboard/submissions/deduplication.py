"""Carries out each form submission once, however often a double click or a reload sends it.

A repeat is a request from the same user to the same URL with exactly the same fields. Filling in the form again on
purpose does not count as one, because two hidden fields change: Django masks the CSRF token anew for every page that it
renders, and `static/drafts.js` adds an id for every visit to a page. So a new form is deduplicated without any code or
field of its own, as long as it has the usual CSRF token.
"""

import base64
import hashlib
import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from importlib import import_module

from cryptography.fernet import Fernet
from django.conf import settings
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse, HttpResponseBase, HttpResponseRedirect
from django.middleware.csrf import CSRF_TOKEN_LENGTH
from django.template.loader import render_to_string
from django.utils import timezone
from django.utils.cache import add_never_cache_headers
from django.utils.crypto import salted_hmac

from gpulse.core.auth.principals import Via
from gpulse.core.middleware.audit_middleware import READ_ONLY_POSTS
from gpulse.core.middleware.auth_middleware import principal_of
from gpulse.dashboard.models import FormSubmission
from gpulse.dashboard.submissions.requests import is_connection_test, is_form_post, referring_page

logger = logging.getLogger(__name__)

# How long a repeat gets a copy of the first response. After a double click the browser shows only the second response,
# so that one too must show any token or password that the form created.
REPLAY_PERIOD = timedelta(minutes=1)
RETENTION = timedelta(days=90)
MAX_WAIT_SECONDS = 30
_POLL_SECONDS = 0.05
_ALREADY_DONE = (
    "Already done",
    "this form was sent before, and was carried out then. A token or password that it made is not shown again",
)
_UNFINISHED = (
    "Already sent",
    "this form was sent before, and has not finished. Check whether it took effect before you fill it in again",
)


@dataclass(frozen=True)
class _SubmissionKey:
    fingerprint: str
    cipher: Fernet


class DeduplicationMiddleware:
    """Processes the first copy of a submission, and replays its response to each repeat.

    This middleware wraps the audit and messages middleware, and a repeat never reaches them. So a repeat adds no audit
    entry, and shows the first copy's message.
    """

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponseBase]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponseBase:
        if (identity := _identify(request)) is None:
            return self.get_response(request)
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        while True:
            submission, is_first = FormSubmission.objects.get_or_create(
                fingerprint=identity.fingerprint, defaults={"received_at": timezone.now()}
            )
            if is_first:
                return self._process(request, submission, identity.cipher)
            if submission.is_finished:
                return _replay(request, submission, identity.cipher)
            if time.monotonic() > deadline:
                return _conflict_page(request, *_UNFINISHED)
            time.sleep(_POLL_SECONDS)

    def _process(self, request: HttpRequest, submission: FormSubmission, cipher: Fernet) -> HttpResponseBase:
        session_key = request.session.session_key
        response = self.get_response(request)
        try:
            if response.status_code >= 400:  # a refused submission may be sent again
                submission.delete()
                return response
            if isinstance(response, HttpResponse):
                new_session_key = request.session.session_key if request.session.session_key != session_key else None
                if new_session_key:  # a repeat may load this session before the session middleware has saved it
                    request.session.save()
                submission.sealed_response = cipher.encrypt(_serialize(response, new_session_key)).decode()
            submission.is_finished = True
            submission.save()
            _expire_submissions()
        except DatabaseError as error:  # the change is made, so its response must still go out
            logger.error("Cannot record the outcome of the form %r: %s", request.path, error)
        return response


def _identify(request: HttpRequest) -> _SubmissionKey | None:
    """Return the submission's key, or None unless a signed-in browser sent a form that changes something."""
    if not is_form_post(request) or request.path in READ_ONLY_POSTS:
        return None
    if (principal := principal_of(request)) is None or principal.via == Via.TOKEN:
        return None
    # Skip requests without a masked CSRF token. A script may send the cookie's unmasked token, which is the same in
    # each of its requests, so its deliberate repeats would look like double clicks.
    if len(request.POST.get("csrfmiddlewaretoken", "")) != CSRF_TOKEN_LENGTH or is_connection_test(request.POST):
        return None
    files = hashlib.sha256()
    for upload in request.FILES.values():
        for chunk in upload.chunks():  # type: ignore[union-attr]
            files.update(chunk)
        upload.seek(0)  # type: ignore[union-attr]
    sent = [principal.name, principal.role, request.get_full_path(), list(request.POST.lists()), files.hexdigest()]
    digest = salted_hmac("gpulse form submission", json.dumps(sent), algorithm="sha512").digest()
    return _SubmissionKey(digest[:32].hex(), Fernet(base64.urlsafe_b64encode(digest[32:])))


def _serialize(response: HttpResponse, new_session_key: str | None) -> bytes:
    recorded = {
        "status": response.status_code,
        "headers": dict(response.headers),
        "cookies": [cookie.OutputString() for cookie in response.cookies.values()],
        "content": base64.b64encode(response.content).decode(),
        "new_session_key": new_session_key,
    }
    return json.dumps(recorded).encode()


def _replay(request: HttpRequest, submission: FormSubmission, cipher: Fernet) -> HttpResponse:
    if not submission.sealed_response or abs(timezone.now() - submission.received_at) > REPLAY_PERIOD:
        return _conflict_page(request, *_ALREADY_DONE)
    recorded = json.loads(cipher.decrypt(submission.sealed_response))
    content = base64.b64decode(recorded["content"])
    location = recorded["headers"].get("Location")
    response_class = partial(HttpResponseRedirect, location) if location else HttpResponse
    response: HttpResponse = response_class(content=content, status=recorded["status"], headers=recorded["headers"])
    for cookie in recorded["cookies"]:
        response.cookies.load(cookie)
    if recorded["new_session_key"]:  # changing one's password replaces the session
        request.session = import_module(settings.SESSION_ENGINE).SessionStore(recorded["new_session_key"])
        request.session.modified = True
    return response


def _conflict_page(request: HttpRequest, title: str, detail: str) -> HttpResponse:
    page = render_to_string(
        "already_submitted.html", {"title": title, "detail": detail, "back": referring_page(request)}
    )
    response = HttpResponse(page, status=409)
    add_never_cache_headers(response)
    return response


def _expire_submissions() -> None:
    now = timezone.now()
    FormSubmission.objects.filter(received_at__lt=now - RETENTION).delete()
    too_old_to_replay = FormSubmission.objects.filter(received_at__lt=now - REPLAY_PERIOD)
    too_old_to_replay.exclude(sealed_response="").update(sealed_response="")
