"""`gpulse node`: lists and manages nodes and their keys."""

from typing import TYPE_CHECKING

from typer import Typer

from gpulse.cli.text import print_table
from gpulse.cli.tokens import InDemo, open_local_database
from gpulse.common.errors import InputError

if TYPE_CHECKING:
    from fleet.models import Node

app = Typer(rich_markup_mode=None, help="List nodes' keys, revoke one, approve a reinstalled node, or remove one.")


@app.command("list")
def list_nodes(demo: InDemo = False) -> None:
    """List every node and its key, including retired nodes."""
    open_local_database(demo)
    from fleet.api.node_keys import all_keys

    rows = [
        (key.name, key.state, key.last_seen, "yes" if key.retired else "", key.takeover and key.takeover.address)
        for key in all_keys()
    ]
    print_table(("NAME", "KEY", "LAST REPORT", "RETIRED", "TAKEOVER FROM"), rows)


@app.command()
def revoke(name: str, demo: InDemo = False) -> None:
    """Refuse a node's reports until an admin approves it again. Its history stays."""
    node = _find_node(name, demo)
    from django.utils import timezone

    from fleet.enrolment import revoke_key
    from gpulse.core.audit import log

    with log.command("node revoke", name):
        revoke_key(node, timezone.now())
    print(f"{name}'s key is revoked.")


@app.command()
def approve(name: str, demo: InDemo = False) -> None:
    """Approve a takeover: give a node's name to the machine that last requested it."""
    node = _find_node(name, demo)
    from fleet.enrolment import approve_takeover
    from gpulse.core.audit import log

    with log.command("node approve", name) as entry:
        if not approve_takeover(node, node.rival_digest):
            raise InputError(f"no machine is waiting for the name {name}")
        entry.detail += f", for the machine at {node.rival_address}"
    print(f"The machine at {node.rival_address} becomes {name} when its agent next tries to enrol.")


@app.command()
def remove(name: str, demo: InDemo = False) -> None:
    """Remove a node, its key and its charts."""
    node = _find_node(name, demo)
    from gpulse.core.audit import log

    with log.command("node remove", name):
        node.delete()
    print(f"{name} is removed.")


def _find_node(name: str, demo: bool) -> "Node":
    open_local_database(demo)
    from fleet.exporters import is_node_name
    from fleet.models import Node

    if not is_node_name(name) or (node := Node.objects.filter(name=name).first()) is None:
        raise InputError(f"there is no node named {name}")
    return node
