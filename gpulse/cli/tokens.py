"""`gpulse token`."""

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
InDemo = Annotated[bool, Option("--demo", help="Act on the demo's data, not the real data.")]


class TokenRole(StrEnum):
    AGENT = "agent"
    VIEWER = "viewer"
    OPERATOR = "operator"
    ADMIN = "admin"


def open_data(demo: bool) -> None:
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
    name: Annotated[str, Argument(help="What it is for.")],
    role: Annotated[TokenRole, Option()],
    expires_in: Annotated[str | None, Option(metavar="DURATION", help="Such as 90d. Default: never.")] = None,
    replace_nodes: Annotated[bool, Option("--replace-nodes", help="It may take over a node's name unasked.")] = False,
    owner: Annotated[
        str | None, Option(metavar="USER", help="An admin, whose rights it will follow. Default: nobody.")
    ] = None,
    demo: InDemo = False,
) -> None:
    """Print a new token. It cannot be shown again."""
    from gpulse.common.durations import parse_duration

    try:
        lifetime = None if expires_in is None else parse_duration(expires_in)
    except ValueError as error:
        raise InputError(f"--expires-in {error}") from None
    open_data(demo)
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
    open_data(demo)
    from gpulse.core.api.accounts import describe_token, tokens_newest_first

    rows = [
        (t.id, t.name, t.role, t.effective_role or "refused", t.owner, t.created_by, t.last_used_at, t.expires_at)
        for t in map(describe_token, tokens_newest_first().reverse())
    ]
    print_table(("ID", "NAME", "ROLE", "ACTS AS", "OWNER", "MADE BY", "LAST USED", "EXPIRES"), rows)


@app.command()
def transfer(
    owner: Annotated[str, Argument(help="The admin whose rights it will follow.")],
    number: Annotated[int, Option("--id", min=1, max=2**62, help="From `gpulse token list`.")],
    demo: InDemo = False,
) -> None:
    """Give a token another owner. Its secret stays the same."""
    open_data(demo)
    from gpulse.core.audit import log
    from gpulse.core.auth import principals

    (token,) = _find(None, number)
    with log.command("token transfer", str(token)):
        principals.transfer_tokens([token], user := user_named(owner))
    print(f"{token.name} now belongs to {user.username}.")


@app.command()
def revoke(
    name: Annotated[str | None, Argument(help="Revoke every token of this name.")] = None,
    number: Annotated[int | None, Option("--id", min=1, max=2**62, help="Revoke only this one.")] = None,
    demo: InDemo = False,
) -> None:
    """Revoke a token. Nodes that enrolled with it keep their own keys."""
    if (name is None) == (number is None):
        raise InputError("give a token's NAME, or its --id from `gpulse token list`")
    open_data(demo)
    from gpulse.core.audit import log

    tokens = _find(name, number)
    for token in tokens:
        with log.command("token revoke", str(token)):
            token.delete()
    print(f"Revoked {len(tokens)} token(s).")


def _find(name: str | None, number: int | None) -> list["Token"]:
    from gpulse.core.models import Token

    if not (tokens := [token for token in Token.objects.all() if token.pk == number or token.name == name]):
        raise InputError(f"there is no token named {name}" if name else f"there is no token {number}")
    return tokens
