"""Throttles password guessing, by account and by IP address.

A limit per account alone would let a stranger lock the owner out. So a browser that has signed in to the account before
carries a signed cookie, and only its own failures count against it.
"""

import math
import secrets
from dataclasses import dataclass
from datetime import timedelta
from ipaddress import IPv6Address, ip_network

from django.conf import settings
from django.http import HttpRequest, HttpResponseBase
from django.utils import timezone
from django.utils.crypto import salted_hmac

from gpulse.common.errors import InputError
from gpulse.core.db.locks import exclusive
from gpulse.core.middleware.proxies import parse_address
from gpulse.core.models import SignInAttempt

WINDOW = timedelta(minutes=15)
PER_ACCOUNT_AND_SOURCE = 5
PER_ADDRESS = 20
PER_ACCOUNT = 20
_BROWSER_KNOWN_FOR = timedelta(days=365)


class Throttled(InputError):
    def __init__(self, wait: timedelta) -> None:
        self.wait_seconds = max(1, math.ceil(wait.total_seconds()))
        super().__init__(f"too many wrong passwords: try again in {math.ceil(self.wait_seconds / 60)} min")


@dataclass(frozen=True)
class SignInSource:
    """Where an attempt comes from: a known browser's random id, or else an IP address or IPv6 network."""

    name: str
    is_known_browser: bool = False


def source_of(request: HttpRequest, username: str) -> SignInSource:
    if browser := request.get_signed_cookie(_cookie_name(username), None, _account_hash(username), _BROWSER_KNOWN_FOR):
        return SignInSource(browser, is_known_browser=True)
    address = parse_address(request.META.get("REMOTE_ADDR", ""))
    # One IPv6 subscriber has a whole /64, so it counts as one address.
    return SignInSource(str(ip_network((address, 64), strict=False) if isinstance(address, IPv6Address) else address))


def remember_browser(response: HttpResponseBase, username: str) -> None:
    response.set_signed_cookie(
        _cookie_name(username),
        secrets.token_hex(16),
        _account_hash(username),
        max_age=_BROWSER_KNOWN_FOR,
        secure=settings.SESSION_COOKIE_SECURE,
        httponly=True,
        samesite="Lax",
    )


def begin_attempt(username: str, source: SignInSource) -> None:
    """Count an attempt as failed, or raise Throttled.

    Call this before checking the password, so that concurrent guesses cannot exceed the limits.
    """
    account, now = _account_hash(username), timezone.now()
    recent = SignInAttempt.objects.filter(at__gt=now - WINDOW, at__lt=now + WINDOW).order_by("-at")
    limits = [(recent.filter(account=account, source=source.name), PER_ACCOUNT_AND_SOURCE)]
    if not source.is_known_browser:
        limits.append((recent.filter(source=source.name), PER_ADDRESS))
        limits.append((recent.filter(account=account, from_known_browser=False), PER_ACCOUNT))
    with exclusive("sign-in", wait=True):
        if blocking := [attempt.at for attempts, limit in limits for attempt in attempts[limit - 1 : limit]]:
            raise Throttled(max(blocking) + WINDOW - now)
        SignInAttempt.objects.create(
            account=account, source=source.name, from_known_browser=source.is_known_browser, at=now
        )


def record_success(username: str, source: SignInSource) -> None:
    """Clear the failed attempts on this account from this source."""
    SignInAttempt.objects.filter(account=_account_hash(username), source=source.name).delete()


def clear_attempts(username: str) -> None:
    SignInAttempt.objects.filter(account=_account_hash(username)).delete()


def expire_sign_in_attempts() -> None:
    SignInAttempt.objects.filter(at__lt=timezone.now() - WINDOW).delete()


def _account_hash(username: str) -> str:
    return salted_hmac("gpulse sign-in", username.encode(errors="replace"), algorithm="sha256").hexdigest()


def _cookie_name(username: str) -> str:
    return f"gpulse_browser_{_account_hash(username)[:8]}"
