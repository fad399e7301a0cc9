"""The flags of `gpulse status` and `gpulse export`."""

from typing import Annotated

import typer
from typer import Option

from gpulse import environment
from gpulse.common.errors import InputError

commands = typer.Typer(rich_markup_mode=None)

Server = Annotated[
    str | None, Option(metavar="URL", help="Use this server's API, with GPULSE_TOKEN. Default: the local database.")
]
InDemo = Annotated[bool, Option("--demo", help="Read the demo's data, not the real data.")]


@commands.command()
def status(
    server: Server = None,
    gpus: Annotated[bool, Option("--gpus", help="Show a row for each GPU, not each node.")] = False,
    as_json: Annotated[bool, Option("--json")] = False,
    demo: InDemo = False,
) -> None:
    """Show incidents, endpoints and GPUs. Exits 1 if a warning or worse is open, and 3 if evaluation has stalled."""
    from gpulse.cli import status as command

    _select_data_source(server, demo)
    raise typer.Exit(command.run(server, each_gpu=gpus, as_json=as_json))


@commands.command()
def export(server: Server = None, demo: InDemo = False) -> None:
    """Print a fleet.yaml of the current settings, without secrets."""
    from gpulse.cli import export as command

    _select_data_source(server, demo)
    command.run(server)


def _select_data_source(server: str | None, demo: bool) -> None:
    if demo and server is not None:
        raise InputError("give either --demo or --server")
    if demo:
        environment.enter_demo()
