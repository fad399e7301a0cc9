"""Who may open a socket, and for how long."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from channels.db import database_sync_to_async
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

logger = logging.getLogger(__name__)

RECHECK_SECONDS = 2.0
# Signing out at the proxy cannot be seen from here, so its sockets have to pass it again now and then.
SSO_SOCKET_SECONDS = 15 * 60
_USER_FIELDS = ("pk", "username", "password", "is_active", "is_staff", "is_superuser")


@dataclass(frozen=True)
class SocketCredential:
    via: Via
    value: str = field(repr=False)  # the Authorization header, the session's key, or the name from the proxy

    def holder(self) -> Principal | None:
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
    def is_overdue(self) -> bool:
        return self.credential.via == Via.SSO and time.monotonic() - self.at > SSO_SOCKET_SECONDS


def authenticate(scope: Mapping[str, Any]) -> SocketLogin | None:
    """In the order of `gpulse.core.middleware.auth_middleware`."""
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
    # A browser sends our cookie, and the proxy's, with a socket that another site opens. No CSRF token guards that.
    own = f"{'https' if scope.get('scheme') == 'wss' else 'http'}://{headers.get('host')}"
    if headers.get("origin", own) not in (own, own.replace("http:", "https:", 1), settings.PUBLIC_URL or own):
        return None
    if is_own_token(authorization := headers.get("authorization", "")):
        return _login_with(SocketCredential(Via.TOKEN, authorization))
    session_key = parse_cookie(headers.get("cookie", "")).get(settings.SESSION_COOKIE_NAME, "")
    if session_key.isalnum() and (admission := _login_with(SocketCredential(Via.PASSWORD, session_key))):
        return admission
    try:
        user = sso.user_named_in(scope)
    except PermissionDenied:
        return None
    return _login_with(SocketCredential(Via.SSO, user.username)) if user else None


def _login_with(credential: SocketCredential) -> SocketLogin | None:
    principal = credential.holder()
    return SocketLogin(credential, principal) if principal else None


class _PrincipalCache:
    """Sessions are the most of them, so one is read anew only when its row, or any user's, has changed."""

    def __init__(self) -> None:
        self._users: list[object] = []
        self._sessions: dict[str, tuple[str, Principal | None]] = {}

    def of(self, credentials: Collection[SocketCredential]) -> dict[SocketCredential, Principal | None]:
        by_key = {one.value: one for one in credentials if one.via == Via.PASSWORD}
        users = list(User.objects.order_by("pk").values_list(*_USER_FIELDS)) if by_key else []
        known, self._sessions = self._sessions if users == self._users else {}, {}
        rows = Session.objects.filter(pk__in=by_key, expire_date__gt=timezone.now())
        for key, data in rows.values_list("pk", "session_data"):
            self._sessions[key] = known[key] if key in known and known[key][0] == data else (data, by_key[key].holder())
        self._users = list(users)
        holders = {one: one.holder() for one in credentials if one.via != Via.PASSWORD}
        return holders | {one: self._sessions.get(key, ("", None))[1] for key, one in by_key.items()}


Close = Callable[[], Awaitable[None]]


class RevocationChecker:
    """Asks the database, so it sees what another process or a command revoked. A credential is read once a round."""

    def __init__(self) -> None:
        self._sockets: dict[Close, SocketLogin] = {}
        self._task: asyncio.Task[None] | None = None

    def add(self, close: Close, admission: SocketLogin) -> None:
        self._sockets[close] = admission
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    def discard(self, close: Close) -> None:
        self._sockets.pop(close, None)

    async def _run(self) -> None:
        read = database_sync_to_async(_PrincipalCache().of)
        while self._sockets:
            await asyncio.sleep(RECHECK_SECONDS)
            sockets = dict(self._sockets)
            try:
                holders = await read({given.credential for given in sockets.values()})
            except Exception as error:  # no frame can be rendered either
                logger.warning("Cannot check who holds the open sockets: %s", error)
                continue
            for close, admission in sockets.items():
                if holders[admission.credential] != admission.principal or admission.is_overdue:
                    self.discard(close)
                    await close()


revocation_checker = RevocationChecker()
