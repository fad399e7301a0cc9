"""`gpulse user`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from core.errors import InputError
from gpulse.commands.columns import print_columns
from gpulse.commands.tokens import InDemo, open_data

if TYPE_CHECKING:
    from django.contrib.auth.models import User

app = Typer(rich_markup_mode=None, help="Add, list, change and remove users.")


class RoleName(StrEnum):
    VIEWER = "viewer"
    OPERATOR = "operator"
    ADMIN = "admin"


@app.command()
def add(
    name: str,
    role: Annotated[RoleName, Option()],
    sso: Annotated[bool, Option("--sso", help="They come by single sign-on, and get no password.")] = False,
    demo: InDemo = False,
) -> None:
    """Add a user, and print their password. It cannot be shown again."""
    open_data(demo)
    from core import audit, users
    from core.models import Role

    _, password = users.add_user(name, Role(role), sso=sso)
    audit.record_command("user add", f"{name}, role {role}")
    print(f"Username: {name}" + (f"\nPassword: {password}" if password else ""))


@app.command("list")
def list_users(demo: InDemo = False) -> None:
    """List the users."""
    open_data(demo)
    from core.accounts_api import all_users

    rows = [(u.name, u.role, "disabled" if u.disabled else u.signs_in_by, u.last_sign_in) for u in all_users()]
    print_columns(("NAME", "ROLE", "SIGNS IN BY", "LAST SIGN-IN"), rows)


@app.command()
def role(name: str, role: RoleName, demo: InDemo = False) -> None:
    """Give a user another role."""
    _change("role", _find(name, demo), role=role)


@app.command()
def disable(name: str, demo: InDemo = False) -> None:
    """Sign a user out, and keep them out."""
    _change("disable", _find(name, demo), disabled=True)


@app.command()
def enable(name: str, demo: InDemo = False) -> None:
    """Let a disabled user in again."""
    _change("enable", _find(name, demo), disabled=False)


@app.command()
def reset_password(name: str, demo: InDemo = False) -> None:
    """Print a new password for a user, and sign them out."""
    user = _find(name, demo)
    from core import audit, users

    print(f"Username: {user.username}\nPassword: {users.reset_password(user)}")
    audit.record_command("user reset-password", user.username)


@app.command()
def remove(name: str, demo: InDemo = False) -> None:
    """Remove a user. The tokens that they made go on working."""
    user = _find(name, demo)
    from core import audit, users

    users.remove_user(user)
    audit.record_command("user remove", user.username)
    print(f"{user.username} is removed.")


def _find(name: str, demo: bool) -> "User":
    open_data(demo)
    from core.users import find_user

    if (user := find_user(name)) is None:
        raise InputError(f"there is no user named {name}")
    return user


def _change(command: str, user: "User", *, role: RoleName | None = None, disabled: bool | None = None) -> None:
    from core import audit, users
    from core.models import Role

    change = f"{user.username}: {users.change_user(user, role=Role(role) if role else None, disabled=disabled)}"
    audit.record_command(f"user {command}", change)
    print(change)
