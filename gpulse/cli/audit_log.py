"""`gpulse audit`: prints the audit log."""

from typing import Annotated

from typer import Option

from gpulse.cli.text import print_table
from gpulse.cli.tokens import InDemo, open_local_database
from gpulse.common.errors import InputError


def audit(
    actor: Annotated[str, Option(metavar="NAME", help="Only the entries of this user or token.")] = "",
    text: Annotated[str, Option(help="Text to find in the action, detail, changes or address.")] = "",
    limit: Annotated[int, Option(min=1, max=10**6)] = 50,
    demo: InDemo = False,
) -> None:
    """Print the newest entries of the audit log."""
    open_local_database(demo)
    from pydantic import ValidationError

    from gpulse.core.audit.log import AuditFilter

    try:
        entries = AuditFilter(actor=actor, text=text).entries()
    except ValidationError:
        raise InputError("--actor and --text must each be one line of at most 200 characters") from None
    rows = entries.values_list("at", "actor", "via", "address", "outcome", "action", "detail", "changes")[:limit]
    lines = [(*row, "; ".join(filter(None, [detail, *changes.splitlines()]))) for *row, detail, changes in rows]
    print_table(("WHEN", "WHO", "VIA", "FROM", "OUTCOME", "ACTION", "DETAIL"), reversed(lines))
