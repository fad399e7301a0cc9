"""The /api/v1 routes for users and tokens."""

from datetime import datetime

from django.contrib.auth import update_session_auth_hash
from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.http import Http404, HttpRequest
from django.shortcuts import get_object_or_404
from ninja import Query, Router, Status
from pydantic import BaseModel, ConfigDict, StrictBool

from gpulse.common.durations import Duration
from gpulse.common.names import TextLine
from gpulse.core.api.pagination import Page, Pagination
from gpulse.core.auth import sign_in_throttle, users
from gpulse.core.auth.principals import Via, effective_role, issue_token, role_of, transfer_tokens, why_token_is_refused
from gpulse.core.middleware.audit_middleware import set_audit_detail
from gpulse.core.middleware.auth_middleware import require
from gpulse.core.models import Role, Token
from gpulse.core.stored_settings import StrictModel

router = Router(tags=["access"])


class Me(BaseModel):
    name: str
    role: Role
    via: Via


class PasswordChange(BaseModel):
    model_config = ConfigDict(extra="forbid")  # not StrictModel, which would strip spaces from passwords

    current: TextLine
    new: TextLine


class UserSpec(StrictModel):
    name: TextLine
    role: users.UserRole
    sso: bool = False


class UserChange(StrictModel):
    role: users.UserRole | None = None
    disabled: StrictBool | None = None


class UserOut(BaseModel):
    name: str
    role: Role
    disabled: bool
    signs_in_by: Via
    last_sign_in: datetime | None


class UserWithPassword(UserOut):
    password: str | None  # shown once, in this response


class TokenSpec(StrictModel):
    name: TextLine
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
    is_personal: bool  # False for the server's own tokens, which are made on its command line
    owner: str | None  # None for the server's own tokens, and once the owner is removed
    effective_role: Role | None  # never above the owner's present role; None while the token is refused
    refused_because: str | None


class NewToken(TokenOut):
    token: str  # shown once, in this response


def describe_user(user: User) -> UserOut:
    return UserOut(
        name=user.username,
        role=role_of(user),
        disabled=not user.is_active,
        signs_in_by=Via.PASSWORD if user.has_usable_password() else Via.SSO,
        last_sign_in=user.last_login,
    )


def describe_token(token: Token) -> TokenOut:
    derived = {
        "owner": token.owner.username if token.owner else None,
        "effective_role": effective_role(token),
        "refused_because": why_token_is_refused(token),
    }
    stored = {name: getattr(token, name) for name in TokenOut.model_fields if name not in derived}
    return TokenOut.model_validate(stored | derived)


def tokens_newest_first() -> QuerySet[Token]:
    return Token.objects.select_related("owner").order_by("-pk")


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
    """Change the caller's password, and sign out their other browsers. The caller must be signed in by password."""
    if require(request, Role.VIEWER).via != Via.PASSWORD or not isinstance(user := request.user, User):
        raise users.UserConflict("only someone who has signed in by password has one to change")
    users.change_password(user, change.current, change.new, sign_in_throttle.source_of(request, user.username))
    update_session_auth_hash(request, user)
    return Status(204, None)


@router.get("/users", response=Page[UserOut])
def list_users(request: HttpRequest, pagination: Query[Pagination]) -> Page[UserOut]:
    require(request, Role.ADMIN)
    return pagination.paginate_rows(User.objects.order_by("username"), describe_user)


@router.post("/users", response={201: UserWithPassword})
def add_user(request: HttpRequest, spec: UserSpec) -> Status[UserWithPassword]:
    require(request, Role.ADMIN)
    user, password = users.add_user(spec.name, Role(spec.role), sso=spec.sso)
    set_audit_detail(request, f"{spec.name}, role {spec.role}")
    return Status(201, UserWithPassword(password=password, **dict(describe_user(user))))


@router.patch("/users/{name}", response=UserOut)
def change_user(request: HttpRequest, name: str, change: UserChange) -> UserOut:
    require(request, Role.ADMIN)
    user, role = user_or_404(name), Role(change.role) if change.role else None
    set_audit_detail(request, users.change_user(user, role=role, disabled=change.disabled))
    return describe_user(user)


@router.delete("/users/{name}", response={204: None})
def remove_user(request: HttpRequest, name: str, take_over_tokens: bool = False) -> Status[None]:
    """Remove a user. Their tokens stop working, unless the caller takes them over."""
    caller = require(request, Role.ADMIN)
    if take_over_tokens:
        users.remove_user_keeping_tokens(user_or_404(name), caller.user)
    else:
        users.remove_user(user_or_404(name))
    return Status(204, None)


@router.post("/users/{name}/reset-password", response=UserWithPassword)
def reset_password(request: HttpRequest, name: str) -> UserWithPassword:
    require(request, Role.ADMIN)
    user = user_or_404(name)
    return UserWithPassword(password=users.reset_password(user), **dict(describe_user(user)))


@router.get("/tokens", response=Page[TokenOut])
def list_tokens(request: HttpRequest, pagination: Query[Pagination]) -> Page[TokenOut]:
    require(request, Role.ADMIN)
    return pagination.paginate_rows(tokens_newest_first(), describe_token)


@router.post("/tokens", response={201: NewToken})
def add_token(request: HttpRequest, spec: TokenSpec) -> Status[NewToken]:
    return Status(201, new_token(request, spec))


def new_token(request: HttpRequest, spec: TokenSpec) -> NewToken:
    """Issue a token to the caller. If the caller is itself a token, the new token gets the same owner."""
    caller = require(request, Role.ADMIN)
    token, secret = issue_token(
        spec.name,
        spec.role,
        by=caller.name,
        owner=caller.user,
        may_replace_nodes=spec.may_replace_nodes,
        expires_in=spec.expires_in,
    )
    set_audit_detail(request, str(token))
    return NewToken(token=secret, **dict(describe_token(token)))


@router.post("/tokens/{int:id}/take-over", response=TokenOut)
def take_over_token(request: HttpRequest, id: int) -> TokenOut:
    """Make the caller the token's owner. The token's secret stays the same."""
    caller, token = require(request, Role.ADMIN), get_object_or_404(Token, pk=id)
    transfer_tokens([token], caller.user)
    set_audit_detail(request, str(token))
    return describe_token(token)


@router.delete("/tokens/{int:id}", response={204: None})
def revoke_token(request: HttpRequest, id: int) -> Status[None]:
    require(request, Role.ADMIN)
    token = get_object_or_404(Token, pk=id)
    set_audit_detail(request, str(token))
    token.delete()
    return Status(204, None)
