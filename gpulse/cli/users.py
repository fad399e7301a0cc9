"""`gpulse user`: creates and manages user accounts."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from gpulse.cli.text import print_table
from gpulse.cli.tokens import InDemo, open_local_database, user_named

if TYPE_CHECKING:
    from django.contrib.auth.models import User

app = Typer(rich_markup_mode=None, help="Add, list, change and remove users.")


class UserRole(StrEnum):
    VIEWER = "viewer"
    OPERATOR = "operator"
    ADMIN = "admin"


@app.command()
def add(
    name: str,
    role: Annotated[UserRole, Option()],
    sso: Annotated[bool, Option("--sso", help="The user signs in by SSO, and gets no password.")] = False,
    demo: InDemo = False,
) -> None:
    """Add a user, and print their password. It cannot be shown again."""
    open_local_database(demo)
    from gpulse.core.audit import log
    from gpulse.core.auth import users
    from gpulse.core.models import Role

    with log.command("user add", f"{name}, role {role}"):
        _, password = users.add_user(name, Role(role), sso=sso)
    print(f"Username: {name}" + (f"\nPassword: {password}" if password else ""))


@app.command("list")
def list_users(demo: InDemo = False) -> None:
    """List the users."""
    open_local_database(demo)
    from gpulse.core.api.accounts import all_users

    rows = [
        (user.name, user.role, "disabled" if user.disabled else user.signs_in_by, user.last_sign_in)
        for user in all_users()
    ]
    print_table(("NAME", "ROLE", "SIGNS IN BY", "LAST SIGN-IN"), rows)


@app.command()
def role(name: str, role: UserRole, demo: InDemo = False) -> None:
    """Give a user another role."""
    _change("role", _find_user(name, demo), role=role)


@app.command()
def disable(name: str, demo: InDemo = False) -> None:
    """Sign a user out, and block their sign-ins."""
    _change("disable", _find_user(name, demo), disabled=True)


@app.command()
def enable(name: str, demo: InDemo = False) -> None:
    """Let a disabled user sign in again."""
    _change("enable", _find_user(name, demo), disabled=False)


@app.command()
def reset_password(name: str, demo: InDemo = False) -> None:
    """Print a new password for a user, and sign them out."""
    user = _find_user(name, demo)
    from gpulse.core.audit import log
    from gpulse.core.auth import users

    with log.command("user reset-password", user.username):
        print(f"Username: {user.username}\nPassword: {users.reset_password(user)}")


@app.command()
def remove(
    name: str,
    tokens_to: Annotated[str | None, Option(metavar="USER", help="The admin who takes over their tokens.")] = None,
    demo: InDemo = False,
) -> None:
    """Remove a user. Their tokens stop working, unless --tokens-to gives them to another admin."""
    user, stopped = _find_user(name, demo), 0
    from gpulse.core.audit import log
    from gpulse.core.auth import users

    with log.command("user remove", user.username):
        if tokens_to is None:
            stopped = users.remove_user(user)
        else:
            users.remove_user_keeping_tokens(user, user_named(tokens_to))
    print(f"{user.username} is removed.")
    if stopped:
        print(f"{stopped} token(s) of theirs no longer work. `gpulse token transfer` gives one to another admin.")


def _find_user(name: str, demo: bool) -> "User":
    open_local_database(demo)
    return user_named(name)


def _change(command: str, user: "User", *, role: UserRole | None = None, disabled: bool | None = None) -> None:
    from gpulse.core.audit import log
    from gpulse.core.auth import users
    from gpulse.core.models import Role

    with log.command(f"user {command}", user.username) as entry:
        entry.detail += f": {users.change_user(user, role=Role(role) if role else None, disabled=disabled)}"
    print(entry.detail)
