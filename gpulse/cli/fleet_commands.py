"""The flags of the commands that read the fleet, such as `status`, and of `export`, `apply` and `schema`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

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
def explain(
    endpoint: Annotated[str, Argument(help="The endpoint's name.")],
    length: Annotated[
        str | None, Option("--range", metavar="DURATION", help="The span's length. Default: 15m.")
    ] = None,
    start: Annotated[str | None, Option(metavar="TIME", help="ISO 8601, in UTC unless it gives an offset.")] = None,
    end: Annotated[str | None, Option(metavar="TIME", help="Default: now.")] = None,
    server: Server = None,
    as_json: Annotated[bool, Option("--json")] = False,
    demo: InDemo = False,
) -> None:
    """Say why an endpoint was slower in a span than before it, and what to change."""
    from gpulse.cli import explain as command

    _select_data_source(server, demo)
    command.run(endpoint, {"range": length, "start": start, "end": end}, server, as_json=as_json)


@commands.command()
def verdict(
    endpoint: Annotated[str, Argument(help="The endpoint's name.")],
    mark: Annotated[
        str | None, Option(metavar="SUMMARY", help="Add a deploy marker, and wait for the verdict on it.")
    ] = None,
    change_id: Annotated[
        int | None,
        Option("--id", metavar="ID", min=1, max=2**63 - 1, help="The change to wait for. Default: the latest."),
    ] = None,
    max_age: Annotated[
        str | None,
        Option(metavar="DURATION", help="If the latest change is judged and older, wait for a new one. Default: 10m."),
    ] = None,
    timeout: Annotated[str | None, Option(metavar="DURATION", help="The longest to wait. Default: 30m.")] = None,
    no_wait: Annotated[bool, Option("--no-wait", help="Give the verdict as it stands, however old.")] = False,
    fail_undecided: Annotated[
        bool, Option("--fail-undecided", help="Also exit 1 if it is undecided, or not final in time.")
    ] = False,
    server: Server = None,
    as_json: Annotated[bool, Option("--json")] = False,
    demo: InDemo = False,
) -> None:
    """Wait for the verdict on a deploy, as a gate in a pipeline. Exits 1 if it is worse, or does not serve."""
    from gpulse.cli.verdict.command import VerdictOptions, run

    _select_data_source(server, demo)
    options = VerdictOptions(endpoint, server, mark, change_id, max_age, timeout, no_wait, fail_undecided, as_json)
    raise typer.Exit(run(options))


@commands.command("restart-check")
def restart_check(
    engine_version: Annotated[str, Option(metavar="VERSION", help="Check an upgrade to this vLLM release.")] = "",
    server: Server = None,
    as_json: Annotated[bool, Option("--json")] = False,
    demo: InDemo = False,
) -> None:
    """Say whether each engine would start again. Exits 1 if one would not, and 3 if gpulse cannot tell for one."""
    from gpulse.cli import restart_check as command

    _select_data_source(server, demo)
    raise typer.Exit(command.run(engine_version, server, as_json=as_json))


@commands.command()
def export(server: Server = None, demo: InDemo = False) -> None:
    """Print a fleet.yaml of the current settings, without secrets."""
    from gpulse.cli import export as command

    _select_data_source(server, demo)
    command.run(server)


@commands.command()
def apply(
    file: Path,
    server: Server = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show each field that would change, and change nothing.")
    ] = False,
    prune: Annotated[bool, Option("--prune", help="Also remove whatever the file does not list.")] = False,
    fail_on_drift: Annotated[
        bool, Option("--fail-on-drift", help="With --dry-run, exit 1 if anything would change.")
    ] = False,
    alert_on_error: Annotated[
        bool, Option("--alert-on-error", help="If the file fails, open an incident and exit 0, so a server can start.")
    ] = False,
) -> None:
    """Apply a fleet.yaml. If any part fails, nothing is changed."""
    from gpulse.cli import apply as command

    raise typer.Exit(
        command.run(
            file, server, dry_run=dry_run, prune=prune, fail_on_drift=fail_on_drift, alert_on_error=alert_on_error
        )
    )


@commands.command()
def schema() -> None:
    """Print the JSON Schema of fleet.yaml, for editors."""
    from gpulse.server.startup import load_django

    load_django()
    from gpulse.fleetfile.json_schema import fleet_schema_json

    print(fleet_schema_json(), end="")


def _select_data_source(server: str | None, demo: bool) -> None:
    if demo and server is not None:
        raise InputError("give either --demo or --server")
    if demo:
        environment.enter_demo()
