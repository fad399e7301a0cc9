"""`gpulse agent pause` and `resume`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from gpulse import environment
from gpulse.common.errors import InputError

if TYPE_CHECKING:
    from gpulse.agent.pause_client import PauseResult

agents = typer.Typer(rich_markup_mode=None, subcommand_metavar="[pause|resume]")

StateDir = Annotated[Path | None, Option(metavar="DIR", help="The agent's. Default: found from the running agent.")]
NodeName = Annotated[str | None, Option(metavar="NODE", help="Which agent, if this machine has several.")]
Wait = Annotated[str, Option("--timeout", metavar="DURATION", help="How long to wait for the agent.")]


@agents.command()
def pause(
    context: typer.Context,
    length: Annotated[str, Option("--for", metavar="DURATION", help="It resumes by itself then. At most 24h.")] = "30m",
    state_dir: StateDir = None,
    name: NodeName = None,
    wait: Wait = "60s",
) -> None:
    """Let go of the driver, for a GPU reset or an upgrade. Heartbeats go on. Exits 1 if it could not."""
    from gpulse.agent import pause_client

    seconds, wait_seconds = _seconds("--for", length), _seconds("--timeout", wait)
    _finish(pause_client.pause(_folder(context, state_dir, name), seconds, wait_seconds))


@agents.command()
def resume(context: typer.Context, state_dir: StateDir = None, name: NodeName = None, wait: Wait = "60s") -> None:
    """End a pause early. Exits 1 if the agent then cannot read the driver."""
    from gpulse.agent import pause_client

    _finish(pause_client.resume(_folder(context, state_dir, name), _seconds("--timeout", wait)))


def _seconds(flag: str, text: str) -> float:
    from gpulse.common.durations import parse_duration

    try:
        return parse_duration(text).total_seconds()
    except ValueError as error:
        raise InputError(f"{flag} {error}") from None


def _folder(context: typer.Context, state_dir: Path | None, name: str | None) -> Path:
    from gpulse.agent.locate import find_state_dir, is_state_dir

    before = context.parent.params if context.parent else {}  # as in `gpulse agent --state-dir DIR pause`
    advice = "run this as the agent's user or with sudo"
    if given := state_dir or before.get("state_dir"):
        if not is_state_dir(Path(given)):
            raise InputError(f"{given} is not an agent's state folder, or may not be read; check it, and {advice}")
        return Path(given)
    if found := find_state_dir(name or before.get("name"), [environment.data_dir() / "agent"]):
        return found
    raise InputError(f"no agent was found on this machine; {advice}, or give its --state-dir")


def _finish(outcome: "PauseResult") -> None:
    print(outcome.message, file=sys.stdout if outcome.is_done else sys.stderr)
    raise typer.Exit(0 if outcome.is_done else 1)
