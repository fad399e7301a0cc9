"""`gpulse token`: creates and manages API tokens."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from gpulse import environment
from gpulse.cli.text import print_table
from gpulse.common.errors import InputError

if TYPE_CHECKING:
    from django.contrib.auth.models import User

    from gpulse.core.models import Token

app = Typer(rich_markup_mode=None, help="Create, list, transfer and revoke bearer tokens.")
InDemo = Annotated[bool, Option("--demo", help="Use the demo's data, not the real data.")]


class TokenRole(StrEnum):
    AGENT = "agent"
    VIEWER = "viewer"
    OPERATOR = "operator"
    ADMIN = "admin"


def open_local_database(demo: bool) -> None:
    from gpulse.server.startup import open_database

    if demo:
        environment.enter_demo()
    open_database(needs_secrets=False)


def user_named(name: str) -> "User":
    from gpulse.core.auth.users import find_user

    if (user := find_user(name)) is None:
        raise InputError(f"there is no user named {name}")
    return user


@app.command()
def create(
    name: Annotated[str, Argument(help="What the token is for.")],
    role: Annotated[TokenRole, Option()],
    expires_in: Annotated[str | None, Option(metavar="DURATION", help="Such as 90d. Default: never.")] = None,
    replace_nodes: Annotated[bool, Option("--replace-nodes", help="Allow node takeovers without approval.")] = False,
    owner: Annotated[
        str | None, Option(metavar="USER", help="The admin whose role limits the token. Default: nobody.")
    ] = None,
    demo: InDemo = False,
) -> None:
    """Print a new token. It cannot be shown again."""
    from gpulse.common.durations import parse_duration

    try:
        lifetime = None if expires_in is None else parse_duration(expires_in)
    except ValueError as error:
        raise InputError(f"--expires-in {error}") from None
    open_local_database(demo)
    from gpulse.core.audit import log
    from gpulse.core.auth import principals
    from gpulse.core.models import Role

    by = f"{log.shell_user()} at the command line"
    with log.command("token create", name) as entry:
        user = None if owner is None else user_named(owner)
        token, secret = principals.issue_token(
            name, Role(role), by=by, owner=user, may_replace_nodes=replace_nodes, expires_in=lifetime
        )
        entry.detail = str(token)
    print(secret)


@app.command("list")
def list_tokens(demo: InDemo = False) -> None:
    """List the tokens, without their secrets."""
    open_local_database(demo)
    from gpulse.core.api.accounts import describe_token, tokens_newest_first

    rows = [
        (
            row.id,
            row.name,
            row.role,
            row.effective_role or "refused",
            row.owner,
            row.created_by,
            row.last_used_at,
            row.expires_at,
        )
        for row in map(describe_token, tokens_newest_first().reverse())
    ]
    print_table(("ID", "NAME", "ROLE", "ACTS AS", "OWNER", "MADE BY", "LAST USED", "EXPIRES"), rows)


@app.command()
def transfer(
    owner: Annotated[str, Argument(help="The admin whose role will limit the token.")],
    token_id: Annotated[int, Option("--id", min=1, max=2**62, help="From `gpulse token list`.")],
    demo: InDemo = False,
) -> None:
    """Give a token another owner. Its secret stays the same."""
    open_local_database(demo)
    from gpulse.core.audit import log
    from gpulse.core.auth import principals

    (token,) = _find_tokens(None, token_id)
    with log.command("token transfer", str(token)):
        principals.transfer_tokens([token], user := user_named(owner))
    print(f"{token.name} now belongs to {user.username}.")


@app.command()
def revoke(
    name: Annotated[str | None, Argument(help="Revoke every token of this name.")] = None,
    token_id: Annotated[int | None, Option("--id", min=1, max=2**62, help="Revoke only this one.")] = None,
    demo: InDemo = False,
) -> None:
    """Revoke a token. Nodes that enrolled with it keep their own keys."""
    if (name is None) == (token_id is None):
        raise InputError("give a token's NAME, or its --id from `gpulse token list`")
    open_local_database(demo)
    from gpulse.core.audit import log

    tokens = _find_tokens(name, token_id)
    for token in tokens:
        with log.command("token revoke", str(token)):
            token.delete()
    print(f"Revoked {len(tokens)} token(s).")


def _find_tokens(name: str | None, token_id: int | None) -> list["Token"]:
    from gpulse.core.models import Token

    if not (tokens := [token for token in Token.objects.all() if token.pk == token_id or token.name == name]):
        raise InputError(f"there is no token named {name}" if name else f"there is no token {token_id}")
    return tokens
