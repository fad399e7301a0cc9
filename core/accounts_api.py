"""Users and tokens in /api/v1."""

from datetime import datetime

from django.contrib.auth import update_session_auth_hash
from django.contrib.auth.models import User
from django.http import Http404, HttpRequest
from django.shortcuts import get_object_or_404
from ninja import Query, Router, Status
from pydantic import BaseModel, ConfigDict, StrictBool

from core import throttle, users
from core.access import Via, issue_token, role_of
from core.audit_trail import note
from core.durations import Duration
from core.gate import require
from core.models import Role, Token
from core.names import Line
from core.paging import Page, Window
from core.stored_settings import Strict

router = Router(tags=["access"])


class Me(BaseModel):
    name: str
    role: Role
    via: Via


class PasswordChange(BaseModel):
    model_config = ConfigDict(extra="forbid")  # not Strict, which would strip the passwords

    current: Line
    new: Line


class UserSpec(Strict):
    name: Line
    role: users.UserRole
    sso: bool = False


class UserChange(Strict):
    role: users.UserRole | None = None
    disabled: StrictBool | None = None


class UserOut(BaseModel):
    name: str
    role: Role
    disabled: bool
    signs_in_by: Via
    last_sign_in: datetime | None


class UserWithPassword(UserOut):
    password: str | None  # shown only here


class TokenSpec(Strict):
    name: Line
    role: Role
    expires_in: Duration | None = None
    may_replace_nodes: bool = False


class TokenOut(BaseModel):
    id: int
    name: str
    role: Role
    may_replace_nodes: bool
    created_at: datetime
    created_by: str
    last_used_at: datetime | None
    expires_at: datetime | None
    has_expired: bool


class NewToken(TokenOut):
    token: str  # shown only here


def describe_user(user: User) -> UserOut:
    return UserOut(
        name=user.username,
        role=role_of(user),
        disabled=not user.is_active,
        signs_in_by=Via.PASSWORD if user.has_usable_password() else Via.SSO,
        last_sign_in=user.last_login,
    )


def describe_token(token: Token) -> TokenOut:
    return TokenOut.model_validate(token, from_attributes=True)


def all_users() -> list[UserOut]:
    return [describe_user(user) for user in User.objects.order_by("username")]


def user_or_404(name: str) -> User:
    if (user := users.find_user(name)) is None:
        raise Http404
    return user


@router.get("/me", response=Me)
def who_am_i(request: HttpRequest) -> Me:
    return Me.model_validate(require(request, Role.VIEWER), from_attributes=True)


@router.post("/me/password", response={204: None})
def change_own_password(request: HttpRequest, change: PasswordChange) -> Status[None]:
    """For someone who is signed in by password. It signs out their other browsers."""
    if require(request, Role.VIEWER).via != Via.PASSWORD or not isinstance(user := request.user, User):
        raise users.UserConflict("only someone who has signed in by password has one to change")
    users.change_password(user, change.current, change.new, throttle.source_of(request, user.username))
    update_session_auth_hash(request, user)
    return Status(204, None)


@router.get("/users", response=Page[UserOut])
def list_users(request: HttpRequest, window: Query[Window]) -> Page[UserOut]:
    require(request, Role.ADMIN)
    return window.of_rows(User.objects.order_by("username"), describe_user)


@router.post("/users", response={201: UserWithPassword})
def add_user(request: HttpRequest, spec: UserSpec) -> Status[UserWithPassword]:
    require(request, Role.ADMIN)
    user, password = users.add_user(spec.name, Role(spec.role), sso=spec.sso)
    note(request, f"{spec.name}, role {spec.role}")
    return Status(201, UserWithPassword(password=password, **dict(describe_user(user))))


@router.patch("/users/{name}", response=UserOut)
def change_user(request: HttpRequest, name: str, change: UserChange) -> UserOut:
    require(request, Role.ADMIN)
    user, role = user_or_404(name), Role(change.role) if change.role else None
    note(request, users.change_user(user, role=role, disabled=change.disabled))
    return describe_user(user)


@router.delete("/users/{name}", response={204: None})
def remove_user(request: HttpRequest, name: str) -> Status[None]:
    require(request, Role.ADMIN)
    users.remove_user(user_or_404(name))
    return Status(204, None)


@router.post("/users/{name}/reset-password", response=UserWithPassword)
def reset_password(request: HttpRequest, name: str) -> UserWithPassword:
    require(request, Role.ADMIN)
    user = user_or_404(name)
    return UserWithPassword(password=users.reset_password(user), **dict(describe_user(user)))


@router.get("/tokens", response=Page[TokenOut])
def list_tokens(request: HttpRequest, window: Query[Window]) -> Page[TokenOut]:
    require(request, Role.ADMIN)
    return window.of_rows(Token.objects.order_by("-pk"), describe_token)


@router.post("/tokens", response={201: NewToken})
def add_token(request: HttpRequest, spec: TokenSpec) -> Status[NewToken]:
    return Status(201, new_token(request, spec))


def new_token(request: HttpRequest, spec: TokenSpec) -> NewToken:
    by = require(request, Role.ADMIN).name
    token, secret = issue_token(
        spec.name, spec.role, by=by, may_replace_nodes=spec.may_replace_nodes, expires_in=spec.expires_in
    )
    note(request, str(token))
    return NewToken(token=secret, **dict(describe_token(token)))


@router.delete("/tokens/{int:id}", response={204: None})
def revoke_token(request: HttpRequest, id: int) -> Status[None]:
    require(request, Role.ADMIN)
    token = get_object_or_404(Token, pk=id)
    note(request, str(token))
    token.delete()
    return Status(204, None)
