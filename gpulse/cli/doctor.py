"""`gpulse doctor`."""

import json
import os
import sys
import threading
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from gpulse import environment
from gpulse.common.errors import InputError

if TYPE_CHECKING:
    from gpulse.agent.doctor.results import CheckResult

_MAX_LABEL_WIDTH = 24


class DoctorTarget(StrEnum):
    NODE = "node"
    SERVER = "server"


def doctor(
    side: Annotated[
        DoctorTarget | None, Argument(metavar="[node|server]", help="Default: whatever this machine is.")
    ] = None,
    state_dir: Annotated[Path | None, Option(metavar="DIR", help="The agent's. Default: found from it.")] = None,
    name: Annotated[str | None, Option(metavar="NODE", help="Which agent, if this machine has several.")] = None,
    server: Annotated[str | None, Option(metavar="URL", help="This and the next four default to the agent's.")] = None,
    broker: Annotated[str | None, Option(metavar="URL")] = None,
    log_files: Annotated[list[str] | None, Option("--log-file", metavar="GLOB")] = None,
    docker: Annotated[bool, Option("--docker")] = False,
    units: Annotated[list[str] | None, Option("--journal-unit", metavar="UNIT")] = None,
    as_json: Annotated[bool, Option("--json")] = False,
) -> None:
    """Say what this node or server cannot read or reach, and how to fix it. Changes nothing. Exits 1 on a problem."""
    given = _given(server, broker, log_files or [], docker, units or [])
    if side is DoctorTarget.SERVER and (given or state_dir or name):
        raise InputError("`doctor server` reads the GPULSE_* settings; these options are for `doctor node`")
    found = _examine(side, state_dir, name, given)
    print(_as_json(found) if as_json else _as_text(found), flush=True)
    status = int(any(line.status == "problem" for lines in found.values() for line in lines))
    if threading.active_count() > 1:  # Python would wait for a name lookup that hangs
        sys.stderr.flush()
        os._exit(status)
    raise typer.Exit(status)


def _given(server: str | None, broker: str | None, globs: list[str], docker: bool, units: list[str]) -> dict[str, Any]:
    from gpulse.agent.delivery.http_transport import HttpTransport
    from gpulse.agent.optional_features import OptionalFeatures
    from gpulse.agent.supervisors.docker_api import host_from_environment

    if server:
        HttpTransport(server)  # this and the next refuse what the agent would refuse
    OptionalFeatures(docker, units)
    fields = {"server": server, "broker": broker, "log_globs": globs, "journal_units": units}
    fields["docker_host"] = host_from_environment() if docker else None
    return {field: value for field, value in fields.items() if value}


def _examine(
    side: DoctorTarget | None, state_dir: Path | None, name: str | None, given: dict[str, Any]
) -> dict[DoctorTarget, list["CheckResult"]]:
    from gpulse.agent.locate import find_state_dir

    found = {}
    if state_dir and not os.path.isdir(state_dir):  # noqa: PTH112 (it does not raise)
        raise InputError(f"{state_dir} is not a folder, or may not be read")
    is_about_node = side is DoctorTarget.NODE or bool(given or state_dir or name)
    if side is DoctorTarget.SERVER or (not is_about_node and _is_server()):
        from gpulse.server.doctor.checks import check_server

        found[DoctorTarget.SERVER] = check_server()
    if side is not DoctorTarget.SERVER:
        state_dir = state_dir or find_state_dir(name, [environment.data_dir() / "agent"])
        if state_dir or not found:
            found[DoctorTarget.NODE] = _examine_node(state_dir, name, given)
    return found


def _is_server() -> bool:
    is_set = any(map(environment.text, ["GPULSE_DATABASE_URL", "GPULSE_REDIS_URL", "GPULSE_SECRET_KEY"]))
    return is_set or os.access(environment.data_dir() / "gpulse.sqlite3", os.F_OK)


def _examine_node(state_dir: Path | None, name: str | None, given: dict[str, Any]) -> list["CheckResult"]:
    from gpulse.agent.doctor.node import check_node
    from gpulse.agent.locate import AgentSetup, setup_file
    from gpulse.agent.procfs import HostPaths
    from gpulse.agent.run import validate_node_name

    setup = setup_file(state_dir).load() if state_dir else None
    setup = setup or AgentSetup(name=validate_node_name(name), broker=environment.text("GPULSE_AGENT_BROKER_URL"))
    return check_node(setup.model_copy(update=given), state_dir, HostPaths())


def _plain(text: str) -> str:
    """Parts of a line come from other machines, and an address that a user typed may hold a password."""
    from gpulse.diagnosis.launch_redaction import mask_text

    return mask_text("".join(character if character.isprintable() else " " for character in text))


def _as_json(found: dict[DoctorTarget, list["CheckResult"]]) -> str:
    checks = [
        {"side": side, **asdict(line), "detail": _plain(line.detail)} for side, lines in found.items() for line in lines
    ]
    return json.dumps({"ok": all(check["status"] != "problem" for check in checks), "checks": checks}, indent=2)


def _as_text(found: dict[DoctorTarget, list["CheckResult"]]) -> str:
    from gpulse.cli.text import hanging_indent

    every, text = [line for lines in found.values() for line in lines], []
    width = min(max(len(line.check) for line in every), _MAX_LABEL_WIDTH)
    for side, lines in found.items():
        text.append(side.capitalize())
        for line in lines:
            label = f"{line.status:<9}{_plain(line.check):<{width}}  "
            text.append(hanging_indent(label, _plain(line.detail), len(label)))
            text += [hanging_indent("", f"Fix: {line.fix}", len(label))] if line.fix else []
        text.append("")
    counts = {status: sum(line.status == status for line in every) for status in ("problem", "warning")}
    return "\n".join([*text, f"{counts['problem']} problem(s), {counts['warning']} warning(s)."])
