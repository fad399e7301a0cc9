"""Authenticates websockets, and closes them when their credentials are revoked."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from django.conf import settings
from django.contrib.auth import get_user
from django.contrib.auth.models import User
from django.contrib.sessions.backends.db import SessionStore
from django.contrib.sessions.models import Session
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, parse_cookie
from django.utils import timezone

from gpulse.core.auth import sso, users
from gpulse.core.auth.principals import Principal, Via, is_own_token, principal_for_header, principal_for_user
from gpulse.core.db.pool import in_thread

logger = logging.getLogger(__name__)

RECHECK_SECONDS = 2.0
# gpulse cannot see a sign-out at the SSO proxy, so such a socket must reconnect through the proxy this often.
SSO_SOCKET_SECONDS = 15 * 60
_USER_FIELDS = ("pk", "username", "password", "is_active", "is_staff", "is_superuser")


@dataclass(frozen=True)
class SocketCredential:
    via: Via
    value: str = field(repr=False)  # the Authorization header, the session's key, or the name from the proxy

    def find_principal(self) -> Principal | None:
        if self.via == Via.TOKEN:
            return principal_for_header(self.value)
        if self.via == Via.SSO:
            return principal_for_user(users.find_user(self.value))
        request = HttpRequest()
        request.session = SessionStore(self.value)
        return principal_for_user(get_user(request))


@dataclass(frozen=True)
class SocketLogin:
    credential: SocketCredential
    principal: Principal
    at: float = field(default_factory=time.monotonic)

    @property
    def is_expired(self) -> bool:
        return self.credential.via == Via.SSO and time.monotonic() - self.at > SSO_SOCKET_SECONDS


def authenticate(scope: Mapping[str, Any]) -> SocketLogin | None:
    """Authenticate a socket by token, then session, then single sign-on, in the same order as the auth middleware."""
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
    # Check the origin: a browser also sends cookies with a socket that another site opens, and there is no CSRF token.
    own_origin = f"{'https' if scope.get('scheme') == 'wss' else 'http'}://{headers.get('host')}"
    if headers.get("origin", own_origin) not in (
        own_origin,
        own_origin.replace("http:", "https:", 1),
        settings.PUBLIC_URL or own_origin,
    ):
        return None
    if is_own_token(authorization := headers.get("authorization", "")):
        return _login_with(SocketCredential(Via.TOKEN, authorization))
    session_key = parse_cookie(headers.get("cookie", "")).get(settings.SESSION_COOKIE_NAME, "")
    if session_key.isalnum() and (login := _login_with(SocketCredential(Via.PASSWORD, session_key))):
        return login
    try:
        user = sso.user_named_in(scope)
    except PermissionDenied:
        return None
    return _login_with(SocketCredential(Via.SSO, user.username)) if user else None


def _login_with(credential: SocketCredential) -> SocketLogin | None:
    principal = credential.find_principal()
    return SocketLogin(credential, principal) if principal else None


class _PrincipalCache:
    """Looks up who holds each credential.

    Most credentials are sessions, so a session is decoded again only when its row or any user's row has changed.
    """

    def __init__(self) -> None:
        self._users: list[object] = []
        self._sessions: dict[str, tuple[str, Principal | None]] = {}

    def look_up(self, credentials: Collection[SocketCredential]) -> dict[SocketCredential, Principal | None]:
        by_key = {credential.value: credential for credential in credentials if credential.via == Via.PASSWORD}
        users = list(User.objects.order_by("pk").values_list(*_USER_FIELDS)) if by_key else []
        cached, self._sessions = self._sessions if users == self._users else {}, {}
        rows = Session.objects.filter(pk__in=by_key, expire_date__gt=timezone.now())
        for key, data in rows.values_list("pk", "session_data"):
            self._sessions[key] = (
                cached[key] if key in cached and cached[key][0] == data else (data, by_key[key].find_principal())
            )
        self._users = list(users)
        principals = {
            credential: credential.find_principal() for credential in credentials if credential.via != Via.PASSWORD
        }
        return principals | {credential: self._sessions.get(key, ("", None))[1] for key, credential in by_key.items()}


Close = Callable[[], Awaitable[None]]


class RevocationChecker:
    """Closes each socket whose credential has been revoked, or whose role has changed.

    It polls the database, so it also sees changes made by another process or a command. It reads each credential once a
    round.
    """

    def __init__(self) -> None:
        self._sockets: dict[Close, SocketLogin] = {}
        self._task: asyncio.Task[None] | None = None

    def add(self, close: Close, login: SocketLogin) -> None:
        self._sockets[close] = login
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    def discard(self, close: Close) -> None:
        self._sockets.pop(close, None)

    async def _run(self) -> None:
        read = in_thread(_PrincipalCache().look_up)
        while self._sockets:
            await asyncio.sleep(RECHECK_SECONDS)
            sockets = dict(self._sockets)
            try:
                principals = await read({login.credential for login in sockets.values()})
            except Exception as error:  # leave the sockets open: without the database, no frame is rendered
                logger.warning("Cannot check who holds the open sockets", exc_info=error)
                continue
            for close, login in sockets.items():
                if principals[login.credential] != login.principal or login.is_expired:
                    self.discard(close)
                    await close()


revocation_checker = RevocationChecker()
