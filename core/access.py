"""Who is asking, and what they may do."""

import hashlib
import secrets
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum

from django.contrib.auth.models import AnonymousUser, User
from django.db import DatabaseError
from django.utils import timezone

from core.errors import InputError
from core.models import Role, Token

_TOKEN_PREFIX = "gpulse_"
_USE_NOTED_EVERY = timedelta(minutes=1)
_RANKS = [Role.VIEWER, Role.OPERATOR, Role.ADMIN]


class Via(StrEnum):
    PASSWORD = "password"
    SSO = "sso"
    TOKEN = "token"
    COMMAND = "command"


@dataclass(frozen=True)
class Principal:
    name: str
    role: Role
    via: Via
    may_replace_nodes: bool = False

    def can(self, role: Role) -> bool:
        """Viewer, operator and admin each include the one before. An agent token only enrols; so may an admin."""
        if Role.AGENT in (role, self.role):
            return self.role in (role, Role.ADMIN)
        return _RANKS.index(self.role) >= _RANKS.index(role)


def digest(secret: str) -> str:
    # Tokens and claims are long and random, so a slow password hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def issue_token(
    name: str, role: Role, *, by: str, may_replace_nodes: bool = False, expires_in: timedelta | None = None
) -> tuple[Token, str]:
    """Its row, and its secret, which is not kept."""
    name = name.strip()
    if not 0 < len(name) <= 128 or not name.isprintable():
        raise InputError("a token's name must be 1 to 128 printable characters")
    if may_replace_nodes and role != Role.AGENT:
        raise InputError("only an agent token can replace nodes")
    if expires_in is not None and expires_in < timedelta(seconds=1):
        raise InputError("a token must last at least 1s")
    secret = f"{_TOKEN_PREFIX}{secrets.token_urlsafe(32)}"
    token = Token.objects.create(
        name=name,
        role=role,
        digest=digest(secret),
        may_replace_nodes=may_replace_nodes,
        created_by=by,
        expires_at=timezone.now() + expires_in if expires_in else None,
    )
    return token, secret


def create_token(name: str, role: Role, *, may_replace_nodes: bool = False) -> str:
    """For gpulse's own child processes."""
    return issue_token(name, role, by="gpulse", may_replace_nodes=may_replace_nodes)[1]


def revoke_tokens(name: str) -> int:
    return Token.objects.filter(name=name).delete()[0]


def is_bearer(authorization: str) -> bool:
    return authorization.strip().lower().startswith("bearer")


def is_own_token(authorization: str) -> bool:
    """Anything else is a proxy's own sign-in, passed through: a password, or its identity provider's bearer token."""
    return is_bearer(authorization) and authorization.split()[-1].startswith(_TOKEN_PREFIX)


def principal_for_header(authorization: str) -> Principal | None:
    scheme, _, secret = authorization.strip().partition(" ")
    token = Token.objects.filter(digest=digest(secret.strip())).first() if scheme.lower() == "bearer" else None
    if token is None or token.has_expired:
        return None
    now = timezone.now()
    if token.last_used_at is None or now - token.last_used_at > _USE_NOTED_EVERY:
        with suppress(DatabaseError):  # a full disk must not also close /metrics
            Token.objects.filter(pk=token.pk).update(last_used_at=now)
    return Principal(token.name, Role(token.role), Via.TOKEN, token.may_replace_nodes)


def role_of(user: User) -> Role:
    """Django's two flags hold the three roles, so the query that finds a session's user also finds the role."""
    return Role.ADMIN if user.is_superuser else Role.OPERATOR if user.is_staff else Role.VIEWER


def flags_of(role: Role) -> dict[str, bool]:
    return {"is_superuser": role == Role.ADMIN, "is_staff": role != Role.VIEWER}


def principal_for_user(user: User | AnonymousUser | None) -> Principal | None:
    if not isinstance(user, User) or not user.is_active:
        return None
    return Principal(user.username, role_of(user), Via.PASSWORD if user.has_usable_password() else Via.SSO)
