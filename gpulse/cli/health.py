"""`gpulse health`: for a container's health check, so it loads no Django and opens no database."""

from enum import StrEnum
from typing import Annotated

import typer

MAX_LIVENESS_AGE_SECONDS = 30
_TIMEOUT_SECONDS = 5


class ServerRole(StrEnum):
    WEB = "web"
    WORKER = "worker"
    BEAT = "beat"


def health(
    role: Annotated[ServerRole, typer.Argument(metavar="web|worker|beat")],
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port of web, on 127.0.0.1.")] = 8470,
) -> None:
    """Say whether a role on this machine is getting its work done. Exits 1 if not."""
    trouble = _web_trouble(port) if role is ServerRole.WEB else _liveness_problem(role)
    print(trouble or "ok")
    raise typer.Exit(1 if trouble else 0)


def _web_trouble(port: int) -> str | None:
    from contextlib import closing
    from http.client import HTTPConnection, HTTPException

    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT_SECONDS)) as connection:
            connection.request("GET", "/healthz")
            answer = connection.getresponse()
            said = " ".join(answer.read(200).decode(errors="replace").split())
    except (OSError, HTTPException) as error:
        return f"web does not answer on port {port}: {getattr(error, 'strerror', None) or type(error).__name__}"
    return None if answer.status == 200 else f"web answers {answer.status}: {said}"


def _liveness_problem(role: ServerRole) -> str | None:
    from gpulse.server.liveness_files import LivenessFile

    # Each file, the work after which it is touched, and what that work depends on.
    checks = {
        ServerRole.WORKER: [
            (LivenessFile.REPORTS_TAKEN, "read the report queue", "Redis and the database"),
            (LivenessFile.TASK_DONE, "finished a task", "Redis, the database and beat"),
        ],
        ServerRole.BEAT: [(LivenessFile.TASK_SENT, "sent a task", "Redis")],
    }
    for file, work, dependencies in checks[role]:
        age = file.age_seconds()
        if age is None or age > MAX_LIVENESS_AGE_SECONDS:
            since = "with this GPULSE_DATA_DIR" if age is None else f"for {age:.0f} s"
            return f"no {role} has {work} {since}; it needs {dependencies}, and its log has the details"
    return None
