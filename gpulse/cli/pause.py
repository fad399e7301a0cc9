"""`gpulse agent pause` and `resume`: make a running agent release the NVIDIA driver, and open it again."""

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

StateDir = Annotated[Path | None, Option(metavar="DIR", help="The agent's state directory. Default: detected.")]
NodeName = Annotated[str | None, Option(metavar="NODE", help="Which agent, if this machine has several.")]
Timeout = Annotated[str, Option("--timeout", metavar="DURATION", help="How long to wait for the agent.")]


@agents.command()
def pause(
    context: typer.Context,
    duration: Annotated[str, Option("--for", metavar="DURATION", help="How long to pause. At most 24h.")] = "30m",
    state_dir: StateDir = None,
    name: NodeName = None,
    timeout: Timeout = "60s",
) -> None:
    """Release the driver for a GPU reset or an upgrade. The node keeps reporting. Exits 1 on failure."""
    from gpulse.agent import pause_client

    seconds, timeout_seconds = _seconds("--for", duration), _seconds("--timeout", timeout)
    _exit_with(pause_client.pause(_find_state_dir(context, state_dir, name), seconds, timeout_seconds))


@agents.command()
def resume(context: typer.Context, state_dir: StateDir = None, name: NodeName = None, timeout: Timeout = "60s") -> None:
    """End a pause early. Exits 1 if the agent then cannot read the driver."""
    from gpulse.agent import pause_client

    _exit_with(pause_client.resume(_find_state_dir(context, state_dir, name), _seconds("--timeout", timeout)))


def _seconds(flag: str, text: str) -> float:
    from gpulse.common.durations import parse_duration

    try:
        return parse_duration(text).total_seconds()
    except ValueError as error:
        raise InputError(f"{flag} {error}") from None


def _find_state_dir(context: typer.Context, state_dir: Path | None, name: str | None) -> Path:
    from gpulse.agent.find_running_agent import find_state_dir, is_state_dir

    parent_flags = context.parent.params if context.parent else {}  # as in `gpulse agent --state-dir DIR pause`
    advice = "run this as the agent's user or with sudo"
    if given := state_dir or parent_flags.get("state_dir"):
        if not is_state_dir(Path(given)):
            raise InputError(f"{given} is not an agent's state directory, or cannot be read; check it, and {advice}")
        return Path(given)
    if found := find_state_dir(name or parent_flags.get("name"), [environment.data_dir() / "agent"]):
        return found
    raise InputError(f"no agent was found on this machine; {advice}, or give its --state-dir")


def _exit_with(result: "PauseResult") -> None:
    print(result.message, file=sys.stdout if result.is_done else sys.stderr)
    raise typer.Exit(0 if result.is_done else 1)
